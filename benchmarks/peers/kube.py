"""kube-scheduler binding pods to nodes that exist only in the API server."""


def placement_rate(nodes: int, shapes: list[tuple[int, int]]) -> float:
    return 0
