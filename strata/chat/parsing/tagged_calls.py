"""Reads the calls that follow `<tool_call>`, in markup or as JSON, with or without that tag.

Models of the families that use the tag fall into each other's forms, so all of them read every form.
"""

from collections.abc import Mapping

from strata.chat.parsing.calls import CallReader, CallSink, NotACallError
from strata.chat.parsing.feed import Parse
from strata.chat.parsing.json_calls import read_call_objects, read_unmarked_objects
from strata.chat.parsing.markup_calls import read_function
from strata.chat.parsing.markups import CALL, CALL_END, QWEN

CALL_LIST = "<|tool_call|>"  # Granite's, which has no closing tag


def _read_tagged(calls: CallSink) -> Parse[None]:
    feed = calls.feed
    while (yield from feed.take_after_space(CALL, CALL_LIST)):
        pass
    if (yield from feed.look_after_space(QWEN.function)):
        yield from read_function(calls, QWEN, marked=True)
    elif (yield from feed.look_after_space("<parameter", "<function", "<invoke")):
        # A call without a readable name, whose values may quote others.
        calls.inside = True
        raise NotACallError
    elif (yield from feed.take_after_space("```json", "```")):
        yield from read_call_objects(calls, (CALL_END, "```"))
    else:
        if (yield from feed.look_after_space("{{")):  # as some templates show their example
            yield from feed.take_after_space("{")
        yield from read_call_objects(calls, (CALL_END,))


def _read_untagged_json(calls: CallSink) -> Parse[None]:
    yield from read_unmarked_objects(calls, (CALL_END,))


def _read_untagged_markup(calls: CallSink) -> Parse[None]:
    yield from read_function(calls, QWEN, marked=False)


TAGGED_READERS: Mapping[str, CallReader] = {
    CALL: _read_tagged,
    CALL_LIST: _read_tagged,
    QWEN.function: _read_untagged_markup,
    "{": _read_untagged_json,
    "[": _read_untagged_json,
}
