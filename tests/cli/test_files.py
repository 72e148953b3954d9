import bz2
import gzip
import io
import tarfile
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from acl_cupy._support.files import MatrixFileError, load_matrix

pytestmark = pytest.mark.portable

PLAIN = "%%MatrixMarket matrix coordinate real general\n% made by hand\n2 3 3\n1 3 1.5e+02\n1 1 -.25\n2 2 0\n"


def market(kind, *lines):
    return "\n".join([f"%%MatrixMarket matrix {kind}", *lines, ""]).encode()


def npz(save=np.savez, *matrix, **arrays):
    save(content := io.BytesIO(), *matrix, **arrays)
    return content.getvalue()


def csr_npz(indptr, indices):
    return npz(format="csr", shape=(2, 2), indptr=indptr, indices=np.array(indices, int), data=np.ones(len(indices)))


def tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.mtx"))
    return content.getvalue()


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        (tmp_path / "my matrix.mtx").write_bytes(content)
        return load_matrix(tmp_path / "my matrix.mtx")

    return write_and_load


STORED = scipy.sparse.coo_array(([150, -0.25, 0], ([0, 0, 1], [2, 0, 1])), shape=(2, 3))
SPELLINGS = {
    "plain": PLAIN.encode(),
    "gzip": gzip.compress(PLAIN.encode()),
    "bzip2": bz2.compress(PLAIN.encode()),
    "Windows line ends": PLAIN.replace("\n", "\r\n").encode(),
    "old Mac line ends": PLAIN.replace("\n", "\r").encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "all of those": gzip.compress(PLAIN.replace("\n", "\r\n").encode("utf-8-sig")),
    "UTF-16": PLAIN.encode("utf-16"),
    "Latin-1 comment": PLAIN.replace("hand", "René").encode("latin-1"),
    "unended last line": PLAIN.replace("\n", " \n").encode()[:-1],
    "blank lines": ("\n" + PLAIN.replace("\n", "\n \n")).encode(),
    "tabs": PLAIN.replace(" ", "\t").encode(),
    "no-break spaces": PLAIN.replace(" ", "\xa0").encode(),
    "indented": PLAIN.replace("\n", "\n  ").encode(),
    "capitals": PLAIN.upper().encode(),
    "comment among entries": PLAIN.replace("1 1 ", "% next\n1 1 ").encode(),
    "Fortran exponent": PLAIN.replace("e+02", "D+02").encode(),
    "Fortran exponent of three digits": PLAIN.replace("1.5e+02", "0.15+003").encode(),
    "plus sign": PLAIN.replace("1.5", "+1.5").encode(),
    "duplicates": PLAIN.replace("2 3 3\n1 3 1.5e+02", "2 3 4\n1 3 100\n1 3 50").encode(),
    "the field float": PLAIN.replace("real", "float").encode(),
    "indices as floats": PLAIN.replace("1 3 1.5", "1.0e+00 3. 1.5").encode(),
    "typeset minus": PLAIN.replace("-", "\N{MINUS SIGN}").encode(),
    "DOS end of file": PLAIN.encode() + b"\x1a",
    "gzipped npz": gzip.compress(npz(scipy.sparse.save_npz, STORED)),
    "npz of COO": npz(scipy.sparse.save_npz, STORED),
    "npz of CSC": npz(scipy.sparse.save_npz, scipy.sparse.csc_matrix(STORED)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_arrays(load, name):
    a = load(SPELLINGS[name])
    assert (a.shape, a.format) == ((2, 3), "csr")
    assert (a.indptr.tolist(), a.indices.tolist(), a.data.tolist()) == ([0, 2, 3], [0, 2, 1], [-0.25, 150, 0])


@pytest.mark.parametrize(
    ("content", "dense"),
    [
        (market("coordinate pattern general", "1 2 1", "1 2"), [[0, 1]]),
        (market("coordinate integer general", "1 2 2", "1 1 -7", "1 2 3.0"), [[-7, 3]]),
        (market("coordinate integer general", "1 2 2", "1 1 1e+16", f"1 2 {2**63 - 1}"), [[10**16, 2**63 - 1]]),
        (market("coordinate float general", "1 1 1", "1 1 0.5"), [[0.5]]),
        (market("coordinate complex general", "1 1 1", "1 1 2 -3"), [[2 - 3j]]),
        (market("coordinate real general", "1 3 3", "1 1 -Inf", "1 2 NaN", "1 3 1e-2"), [[-np.inf, np.nan, 0.01]]),
        (market("coordinate real symmetric", "2 2 2", "1 1 1", "2 1 5"), [[1, 5], [5, 0]]),
        (market("coordinate real symmetric", "2 2 1", "1 2 5"), [[0, 5], [5, 0]]),
        (market("coordinate real skew-symmetric", "2 2 1", "2 1 5"), [[0, -5], [5, 0]]),
        (market("coordinate complex hermitian", "2 2 1", "2 1 1 2"), [[0, 1 - 2j], [1 + 2j, 0]]),
        (market("coordinate real general", "1 2 0"), [[0, 0]]),
        (market("array real general", "2 2", "1", "2", "0", "4"), [[1, 0], [2, 4]]),
        (market("array real symmetric", "2 2", "1", "2", "3"), [[1, 2], [2, 3]]),
        (market("array integer skew-symmetric", "2 2", "7"), [[0, -7], [7, 0]]),
        (market("array real general", "0 3"), np.zeros((0, 3))),
    ],
)
def test_contents(load, content, dense):
    np.testing.assert_array_equal(load(content).toarray(), dense)


REAL, ONES = "coordinate real general", ["1 1 1"] * 1000
REFUSALS = {
    "neither a Matrix Market file": b"1,2,3\n",
    "nor a SciPy .npz file": b"",
    "sizes after the header is missing": market(REAL),
    "line 4: '1 1 1,5' is not an entry .* must be a point": market(REAL, "%", "1 1 1", "1 1 1,5"),
    "line 3: '1 1 1 2' is not an entry .* coordinate real": market(REAL, "1 1 1", "1 1 1 2"),
    "line 3: '1 1 1.5' is not an entry .* integer": market("coordinate integer general", "1 1 1", "1 1 1.5"),
    "line 3: '1 1 1\\+2' is not an entry": market(REAL, "1 1 1", "1 1 1+2"),
    "line 3: .*x00.* is not an entry": market(REAL, "1 1 1", "1 1 1\0"),
    "declares 99,999,999,999 entries, but it holds 1": market(REAL, "1 1 99999999999", "1 1 1"),
    "declares 3 entries, but it holds 1": market("array real symmetric", "2 2", "1"),
    "line 4: '0 0 1' is at no place .* the format counts from 1": market(REAL, "% counted from 0", "1 1 1", "0 0 1"),
    "line 3: '1 2 1' is at no place": market(REAL, "1 1 1", "1 2 1"),
    "line 3: '1.5 1 1' is at no place": market(REAL, "2 2 1", "1.5 1 1"),
    r"line 1003: '1 1 2\.5e\+00 end' is not": market(REAL, "1 1 2001", *ONES, "1 1 2.5e+00 end", *ONES),
    "line 3: '1 1 1e19' is not an entry": market("coordinate integer general", "1 1 1", "1 1 1e19"),
    "more than 1 entries": market(REAL, "1 1 1", "1 1 1", "1 1 1"),
    "starts with '%%MatrixMarket matrix coordinate quaternion": market("coordinate quaternion general", "1 1 0"),
    "sizes after the header is '2,2,1', not 3 counts": market(REAL, "2,2,1"),
    "must be square": market("array real symmetric", "1 2", "1"),
    "lists both \\(2, 1\\) and its mirror": market("coordinate real symmetric", "2 2 2", "1 2 5", "2 1 5"),
    "limit is 2,147,483,647": market(REAL, "1 4294967304 1", "1 4294967297 1"),
    "ended before the end-of-stream": gzip.compress(PLAIN.encode())[:-12],
    "tar archive": tar(),
    "not written by scipy.sparse.save_npz": npz(x=np.ones(3)),
    "not a zip file": SPELLINGS["npz of COO"][:100],
    "indices must be < 2": csr_npz([0, 1, 2], [0, 9]),
    "index pointers decrease": csr_npz([0, 9, 0], []),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_one_line_with_the_file_and_the_cause(load, cause):
    with pytest.raises(MatrixFileError, match=rf"\A.*my matrix\.mtx: .*{cause}.*\Z"):
        load(REFUSALS[cause])


BOMBS = {
    "neither a Matrix Market": lambda: bz2.compress(bytes(2**20)) * 2000,
    "first 4 MiB": lambda: gzip.compress(market(REAL)) + gzip.compress(b"%\n" * 2**19) * 2000,
    "passes the limit": lambda: gzip.compress(market(REAL, "2 2 1")) + gzip.compress(b"%%%999s\n" % b"" * 2**10) * 2000,
    "more than 4 entries": lambda: (
        gzip.compress(market(REAL, "2 2 4")) + gzip.compress(b"1 1 %99d\n" % 1 * 2**13) * 2000
    ),
    "is not an entry": lambda: bz2.compress(market(REAL, "2 2 1")) + bz2.compress(bytes(2**20)) * 2000,
    "too large for its shape": lambda: npz(np.savez_compressed, format="csr", shape=(2, 2), data=np.zeros(2**22)),
}


@pytest.mark.parametrize("cause", BOMBS)
def test_a_small_file_cannot_fill_memory(load, cause):
    content = BOMBS[cause]()
    tracemalloc.start()
    try:
        with pytest.raises(MatrixFileError, match=cause):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_file_of_many_pieces(load, monkeypatch):
    monkeypatch.setattr("acl_cupy._support.files._SPARE_TEXT", 100)
    lines = [f"1 {column} {column}" for column in range(1, 1001)]
    assert load(market(REAL, "1 1000 1000", *lines)).data.tolist() == list(range(1, 1001))
    with pytest.raises(MatrixFileError, match="line 1003: 'end' is not"):
        load(market(REAL, "1 1000 1000", *lines, "end"))


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(MatrixFileError, match=r"absent\.mtx: No such file"):
        load_matrix(tmp_path / "absent.mtx")
    with pytest.raises(MatrixFileError, match="Is a directory"):
        load_matrix(tmp_path)
