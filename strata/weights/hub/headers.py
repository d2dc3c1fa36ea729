"""Finds the few parts of a remote file that a plan reads."""

from collections.abc import Callable, Iterator

_FIRST_BYTES = 1 << 18
_LARGEST_STEP = 2 << 20  # while a header is of a usual size, so that little is fetched past its end
_MOST_BYTES = 256 << 20
_READ_BY_THE_HOST = "rope_freqs.weight"


def parts_to_plan_with(
    name: str, size: int, read: Callable[[int, int], bytes]
) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the bytes of each part. `read(start, end)` fetches some of the file.

    A damaged header is yielded as it is, for whoever opens the copy to refuse.
    """
    from strata.weights.gguf_files.header import HeaderError, IncompleteHeaderError, parse_header

    if not name.endswith((".gguf", ".safetensors")):
        yield 0, read(0, min(size, _MOST_BYTES))
        return
    data = read(0, min(size, _FIRST_BYTES))
    if name.endswith(".safetensors"):
        yield (
            0,
            data
            + read(len(data), max(len(data), min(8 + int.from_bytes(data[:8], "little"), size, _MOST_BYTES))),
        )
        return
    while True:
        try:
            header = parse_header(data)
        except (HeaderError, IncompleteHeaderError) as error:
            step = max(min(len(data), _LARGEST_STEP), len(data) // 8)
            if isinstance(error, HeaderError) or len(data) >= min(size, _MOST_BYTES):
                break
            data += read(len(data), min(len(data) + step, size))
            continue
        for tensor in header.tensors:
            start = header.data_offset + tensor.offset
            if tensor.name == _READ_BY_THE_HOST:
                yield start, read(start, min(start + min(tensor.nbytes, _FIRST_BYTES), size))
        break
    yield 0, data
