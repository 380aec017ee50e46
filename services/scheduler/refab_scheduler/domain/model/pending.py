"""The list of what has changed since the scheduler last made its decisions."""

from refab_scheduler.domain.model.queues import LiveAllocation, Queue


class PendingWork:
    """What the scheduling loop still has to look at. The loop runs until this is empty.

    Any part that changes something notes it here, so no part has to call the scheduling pass or the dispatcher.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.queues: dict[str, Queue] = {}
        self.allocations: dict[str, LiveAllocation] = {}
        self.freed_nodes: set[str] = set()
        """The nodes that may have gained room."""
        self.retry_watchers = False
        """A job that found no place has gone, so the queues that a plugin held back for it are tried again."""
        self.retry_all = False
        """A node or a rule changed. That can change why a queue waits, even if it does not help the queue."""

    def __bool__(self) -> bool:
        return bool(self.queues or self.allocations or self.freed_nodes or self.retry_watchers or self.retry_all)

    def add_queue(self, queue: Queue) -> None:
        self.queues[queue.id] = queue

    def retry(self, queue: Queue) -> None:
        """Have the plugins try to place the queue's jobs again, even though their last try found no room."""
        queue.unschedulable = False
        self.add_queue(queue)
