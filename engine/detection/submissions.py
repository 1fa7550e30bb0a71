"""Turns a batch's items into procedures, which read them later and on other threads."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hfi.detection.preprocessed import PreprocessedImage
from hfi.inputs.arrays import is_array, publish_device_array
from hfi.inputs.items import is_immutable, resolve_item
from hfi.runtime.call import Submission
from hfi.runtime.procedures import Procedure


def iterate_submissions[T](
    items: Iterable[Any], create_procedure: Callable[[Any], Procedure[T]]
) -> Iterator[Submission[T]]:
    """A lazy source, such as a camera loop, may overwrite an array when it is next advanced."""
    is_materialized = isinstance(items, list | tuple) or is_array(items)

    def create_submission(item: Any) -> Submission[T]:
        item = publish_device_array(resolve_item(item))
        # A PIL image is never stable: it loads lazily, so two threads must not read it at once.
        is_stable = is_immutable(item) or isinstance(item, PreprocessedImage)
        is_stable = is_stable or (is_materialized and is_array(item))
        return Submission(create_procedure(item), blocks_source=not is_stable)

    return map(create_submission, items)
