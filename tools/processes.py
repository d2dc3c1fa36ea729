"""What Linux says of a process and its descendants."""

import re
from pathlib import Path


def family(pid: int) -> list[Path]:
    """Their folders in /proc, its own first."""
    children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [
        Path(f"/proc/{pid}"),
        *(member for some in children for child in some for member in family(int(child))),
    ]


def status_bytes(process: Path, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", (process / "status").read_text())[0])
