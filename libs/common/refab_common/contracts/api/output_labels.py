"""Marks each line of output with the job and the attempt that wrote it. The gateway and the client both do this."""


class OutputLabeller:
    """Puts a label such as `[42.7 attempt 1] ` before each line. It must be given the pieces of output in order."""

    def __init__(self) -> None:
        self._open_line_label: bytes | None = None
        """The label of the last line, while that line lacks its newline."""

    def label(self, job: str, attempt: int, data: bytes) -> bytes:
        if not data:
            return b""
        label = f"[{job} attempt {attempt}] ".encode()
        start = b"" if label == self._open_line_label else self.finish() + label
        self._open_line_label = None if data.endswith(b"\n") else label
        return start + data[:-1].replace(b"\n", b"\n" + label) + data[-1:]

    def finish(self) -> bytes:
        """Returns the newline that the last line lacks, if it does."""
        newline = b"\n" if self._open_line_label else b""
        self._open_line_label = None
        return newline
