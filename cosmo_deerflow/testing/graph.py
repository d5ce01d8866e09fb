"""The middleware nodes of DeerFlow's lead agent, in the order that they run.

Most do nothing here, but each is a frame on the wire and a step towards `recursion_limit`.
"""

from functools import cache

from .records import Version

_ORDER = {
    "before_agent": "ThreadData Uploads Sandbox DynamicContext Todo LoopDetection TerminalResponse",
    "before_model": "DurableContext DeerFlowSummarization Todo",
    "after_model": "SafetyFinishReason ModelLengthFinishReason TerminalResponse LoopDetection "
    "SubagentLimit Title TokenUsage Todo DurableContext",
    "after_agent": "TerminalResponse LoopDetection Memory Todo Sandbox",
}
_NEW_IN_2_1 = {"TerminalResponse", "DurableContext", "ModelLengthFinishReason"}


@cache
def nodes(version: Version, *, plan: bool, subagents: bool) -> dict[str, list[str]]:
    absent = set(_NEW_IN_2_1) if version == "2.0" else set()
    if not plan:
        absent.add("Todo")
    if not subagents:
        absent.add("SubagentLimit")
    return {
        hook: [f"{name}Middleware.{hook}" for name in names.split() if name not in absent]
        for hook, names in _ORDER.items()
    }
