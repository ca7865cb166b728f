"""A cooperative scheduler: one partition runs at a time, until it next waits."""

from threading import Semaphore, Thread


class HardwareFault(AssertionError):
    """An error that would cause a hang or a data race on a GPU."""


class _PartitionAborted(BaseException):
    """Unwinds the other partitions after a fault."""


def require(condition, message):
    if not condition:
        raise HardwareFault(message)


class Partition:
    """The state of one warp partition."""

    def __init__(self):
        self.is_ready, self.resume = (lambda: True), Semaphore(0)
        self.has_waited_for_grid = False  # whether it has called `wait_for_previous_grid`
        self.mmas, self.stores = [], []  # for each operation in flight, the buffers that it reads
        self.copy_groups = [[]]  # buffers that `cp.async` is filling; the last group is not yet committed
        self.unfenced_writes = []  # buffers written since the last proxy fence
        self.pending_until_barrier = []  # callbacks for effects that hold for all warps only after a barrier


class Scheduler:
    def __init__(self, random):
        self.running, self.copies = None, []
        self._random, self._paused, self._errors = random, Semaphore(0), []

    def pause(self, until=lambda: True):
        """Suspend the running partition until it is scheduled again, which requires `until()` to be true."""
        partition = self.running
        partition.is_ready = until
        self._paused.release()
        partition.resume.acquire()
        if self._errors:
            raise _PartitionAborted

    def run(self, jobs):
        """Run each (function, arguments) of `jobs` as a partition, and raise the first error."""
        live_partitions = [Partition() for _ in jobs]
        threads = [
            Thread(target=self._run_partition, args=(partition, live_partitions, *job))
            for partition, job in zip(live_partitions, jobs, strict=True)
        ]
        # Very unequal speeds expose races that fair scheduling would hide. The actor None completes a pending load.
        speeds = {actor: 30 ** self._random.uniform(-1, 1) for actor in (*live_partitions, None)}
        for thread in threads:
            thread.start()
        while live_partitions:
            actors = [partition for partition in live_partitions if self._errors or partition.is_ready()]
            if self.copies:
                actors.append(None)
            if not actors:
                self._errors.append(HardwareFault("deadlock"))
                continue
            (self.running,) = self._random.choices(actors, [speeds[actor] for actor in actors])
            if self.running is None:
                self.copies.pop(self._random.randrange(len(self.copies)))()
            else:
                self.running.resume.release()
                self._paused.acquire()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        require(not self.copies, "the program ended with a load in flight")

    def _run_partition(self, partition, live_partitions, function, arguments):
        partition.resume.acquire()
        try:
            function(*arguments)
            require(not any(partition.copy_groups), "the program ended with a load in flight")
            require(not partition.stores, "the program ended with a store in flight")
        except BaseException as error:
            self._errors.append(error)
        live_partitions.remove(partition)
        self._paused.release()
