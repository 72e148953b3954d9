"""Local processes in one gloo group on the loopback interface, which run a test function together."""

import datetime
import multiprocessing.connection
import os
import traceback
import warnings

WORLD = 4
_PATIENCE = 240  # seconds, which cover compiling kernels on a busy machine


def _serve(rank, store_path, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store_path, WORLD), rank=rank, world_size=WORLD, timeout=timeout
    )
    while True:
        try:
            function, arguments = pipe.recv()
            function(*arguments)
            pipe.send(None)
        except EOFError:  # the tests' process has gone
            return
        except BaseException:
            pipe.send(f"on rank {rank}: {traceback.format_exc()}")


class Ranks:
    """The processes start at the first call, and again after a failure, which may leave some inside a collective."""

    def __init__(self, new_folder):
        self._new_folder, self._processes, self._pipes = new_folder, [], []

    def _start(self):
        context, store_path = multiprocessing.get_context("forkserver"), str(self._new_folder() / "store")
        context.set_forkserver_preload(["torch.distributed.tensor.debug", "torch._dynamo", "acl_cupy.torch"])
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store_path, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, *arguments):
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send((function, arguments))
            waiting = set(self._pipes)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, "a rank did not finish"
                for pipe in ready:
                    failure = pipe.recv()
                    assert failure is None, failure
                    waiting.remove(pipe)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []
