"""Each operator as a C program sets it up. `run` queues it, and `verify` compares it with SciPy or NumPy."""

import numpy as np
import scipy.sparse as sp

from acl_cupy import acl

from ..memory import assert_same_bits
from .session import DATA_TYPES, got, ok, read, view, write

DEVICE_MODE = acl.ACL_SPARSE_POINTER_MODE_DEVICE
DEFAULT, ALG1 = acl.ACL_SPARSE_CSR2CSC_ALG_DEFAULT, acl.ACL_SPARSE_CSR2CSC_ALG1
NUMERIC, SYMBOLIC = acl.ACL_SPARSE_ACTION_NUMERIC, acl.ACL_SPARSE_ACTION_SYMBOLIC
NONE, MEAN, SUM, BATCHMEAN = range(4)


def csr(shape, pointers, indices, values):
    return sp.csr_array((np.array(values, "f4"), np.array(indices, "i4"), np.array(pointers, "i4")), shape)


M = csr((2, 3), [0, 2, 3], [0, 2, 1], [1, 2, 3])


def random_csr(m, n, nnz, seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.divmod(rng.choice(m * n, nnz, replace=False), n)
    return sp.coo_array((rng.integers(1, 100, nnz).astype("f4"), (rows, columns)), (m, n)).tocsr()


def csr_arrays(matrix, base=0):
    return matrix.data, (matrix.indptr + base).astype("i4"), (matrix.indices + base).astype("i4")


class Sum:
    def __init__(self, session, a, b, alpha=1.0, beta=1.0, bases=(0, 0, 0), on_device=False):
        self.handle = session.sparse(mode=DEVICE_MODE) if on_device else session.sparse()
        self.a, self.b, self.alpha, self.beta, self.bases, self.on_device = a, b, alpha, beta, bases, on_device
        self.descriptors = [session.descriptor(base) for base in bases]
        self.A, self.B = ([session.upload(x) for x in csr_arrays(*pair)] for pair in zip((a, b), bases, strict=False))
        self.scalars = [session.upload(x, "f4") if on_device else x for x in (alpha, beta)]
        self.total = session.junk(4) if on_device else acl.Ref()
        pointer_bytes, most = 4 * (a.shape[0] + 1), 4 * (a.nnz + b.nnz)
        self.C = [session.junk(most), session.junk(pointer_bytes), session.junk(most)]
        self.workspaces = session.junk(pointer_bytes), session.junk(pointer_bytes)

    def load(self, a, b, alpha, beta):
        """New operands of the same sizes, at the same addresses."""
        self.a, self.b, self.alpha, self.beta = a, b, alpha, beta
        hosts = *csr_arrays(a, self.bases[0]), *csr_arrays(b, self.bases[1]), *np.array([[alpha], [beta]], "f4")
        for pointer, host in zip(self.A + self.B + self.scalars, hosts, strict=True):
            write(pointer, host)

    def count(self):
        da, db, dc = self.descriptors
        operands = da, self.a.nnz, *self.A[1:], db, self.b.nnz, *self.B[1:], dc, self.C[1]
        return acl.aclsparseXcsrgeam2Nnz(self.handle, *self.a.shape, *operands, self.total, self.workspaces[0])

    def fill(self):
        (da, db, dc), (alpha, beta) = self.descriptors, self.scalars
        operands = alpha, da, self.a.nnz, *self.A, beta, db, self.b.nnz, *self.B, dc, *self.C
        return acl.aclsparseScsrgeam2(self.handle, *self.a.shape, *operands, self.workspaces[1])

    def run(self):
        ok(self.count())
        ok(self.fill())
        return self

    def result(self):
        nnz = int(read(self.total, (), "i4")) if self.on_device else self.total.value
        return read(self.C[1], self.a.shape[0] + 1, "i4"), read(self.C[2], nnz, "i4"), read(self.C[0], nnz, "f4")

    def verify(self):
        a, b = self.a.tocoo(), self.b.tocoo()
        values = np.concatenate([np.float32(self.alpha) * a.data, np.float32(self.beta) * b.data])
        expected = sp.coo_array((values, np.concatenate([a.coords, b.coords], axis=1)), a.shape).tocsr()
        pointers, indices, values = self.result()
        np.testing.assert_array_equal(pointers, expected.indptr + self.bases[2])
        np.testing.assert_array_equal(indices, expected.indices + self.bases[2])
        np.testing.assert_array_equal(values, expected.data)


class Transpose:
    def __init__(self, session, matrix, values=None, alg=DEFAULT, base=0, action=NUMERIC, with_buffer=True):
        self.handle, self.matrix, self.base = session.sparse(), matrix, base
        self.values = matrix.data if values is None else values
        self.options = [DATA_TYPES[self.values.dtype], action, base, alg]
        self.source = [session.upload(x) for x in (self.values, *csr_arrays(matrix, base)[1:])]
        self.outputs = [session.junk(size) for size in (self.values.nbytes, 4 * matrix.shape[1] + 4, 4 * matrix.nnz)]
        self.size = got(acl.aclsparseCsr2cscEx2_bufferSize, *self.arguments())
        self.buffer = session.junk(self.size) if with_buffer else None

    def load(self, matrix):
        self.matrix, self.values = matrix, matrix.data
        for pointer, host in zip(self.source, csr_arrays(matrix, self.base), strict=True):
            write(pointer, host)

    def arguments(self):
        return self.handle, *self.matrix.shape, self.matrix.nnz, *self.source, *self.outputs, *self.options

    def convert(self):
        return acl.aclsparseCsr2cscEx2(*self.arguments(), self.buffer)

    def run(self):
        ok(self.convert())
        return self

    def result(self):
        (values, pointers, indices), nnz = self.outputs, self.matrix.nnz
        pattern = read(pointers, self.matrix.shape[1] + 1, "i4"), read(indices, nnz, "i4")
        return (*pattern, read(values, nnz, self.values.dtype)) if self.options[1] is NUMERIC else pattern

    def verify(self):
        matrix = self.matrix
        expected = sp.csr_array((np.arange(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape).tocsc()
        pointers, indices, *values = self.result()
        np.testing.assert_array_equal(pointers, expected.indptr + self.base)
        np.testing.assert_array_equal(indices, expected.indices + self.base)
        if values:
            assert_same_bits(values[0], self.values[expected.data])


class Dot:
    """Sdot, Cdotu and Cdotc of the same floats. By default they are enough to need scratch memory."""

    def __init__(self, session, n=20_000, seed=0):
        self.handle, self.stream, self.n = session.blas(), session.stream, n
        self.x, self.y, self.out = session.malloc(4 * n), session.malloc(4 * n), session.junk(20)
        self.load(seed)

    def load(self, seed):
        self.hosts = np.random.default_rng(seed).standard_normal((2, self.n), "f4")
        write(self.x, self.hosts[0])
        write(self.y, self.hosts[1])

    def run(self):
        ok(acl.aclblasSdot(self.handle, self.n, self.x, 1, self.y, 1, self.out))
        ok(acl.aclblasCdotu(self.x, self.y, self.out + 4, self.n // 2, self.stream))
        ok(acl.aclblasCdotc(self.x, self.y, self.out + 12, self.n // 2, self.stream))
        return self

    def verify(self):
        x, y = self.hosts.astype("f8")
        u, v = x.view("c16"), y.view("c16")
        expected = [x @ y, *np.array([u @ v, np.vdot(u, v)]).view("f8")]
        np.testing.assert_allclose(read(self.out, 5, "f4"), expected, rtol=1e-6)


def kl_reference(x, t, reduction, log_target=False):
    wide_x, wide_t = x.astype("f8"), t.astype("f8")
    terms = np.exp(wide_t) * (wide_t - wide_x) if log_target else wide_t * (np.log(wide_t) - wide_x)
    return [terms, terms.mean(), terms.sum(), terms.sum() / (x.shape[0] if x.ndim else 1)][reduction]


def plan_kl(x, t, reduction, out, log_target=False):
    size, executor = acl.Ref(), acl.Ref()
    ok(acl.aclnnKlDivGetWorkspaceSize(x, t, reduction, log_target, out, size, executor))
    return size.value, executor.value


class Kl:
    """A mean that is, by default, large enough to need a workspace."""

    def __init__(self, session, shape=(8, 4096), seed=0):
        self.stream, self.shape, nbytes = session.stream, shape, 4 * int(np.prod(shape))
        self.data = session.malloc(nbytes), session.malloc(nbytes), session.junk(4)
        self.tensors = view(self.data[0], shape), view(self.data[1], shape), view(self.data[2], (1,))
        self.workspace = session.junk(self.plan()[0])
        self.load(seed)

    def load(self, seed):
        rng = np.random.default_rng(seed)
        self.hosts = rng.uniform(-9, -5, self.shape).astype("f4"), rng.uniform(0.05, 1, self.shape).astype("f4")
        write(self.data[0], self.hosts[0])
        write(self.data[1], self.hosts[1])

    def plan(self):
        return plan_kl(*self.tensors[:2], MEAN, self.tensors[2])

    def run(self):
        ok(acl.aclnnKlDiv(self.workspace, *self.plan(), self.stream))
        return self

    def verify(self):
        np.testing.assert_allclose(read(self.data[2], (), "f4"), kl_reference(*self.hosts, MEAN), rtol=1e-5)


def every_operator(session, seed=0):
    """Each at a size that takes several blocks, and so scratch memory. None of them waits."""
    a, b = random_csr(40, 1500, 6000, seed), random_csr(40, 1500, 5000, seed + 100)
    return [
        Sum(session, a, b, 2.0, 3.0, on_device=True),
        Transpose(session, a, with_buffer=False),
        Transpose(session, b, alg=ALG1),
        Dot(session, seed=seed),
        Kl(session, seed=seed),
    ]


def move(operator, stream):
    operator.stream = stream
    if isinstance(operator, Dot):
        ok(acl.aclblasSetStream(operator.handle, stream))
    elif not isinstance(operator, Kl):
        ok(acl.aclsparseSetStream(operator.handle, stream))
