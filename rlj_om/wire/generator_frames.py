"""Finds the generator, if any, that is opening a block and may yield to its caller before the block ends."""

import dis
import inspect
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}
_SINGLE_STEPS = {"next", "anext", "__next__", "__anext__", "send", "asend"}
# The modules that step a generator only to set something up for the code that they then run. No whole web framework is
# among them, since it steps a streamed response in the same way.
_SETUP_MODULES = {
    "_pytest.fixtures",
    "pluggy._callers",
    "pytest_asyncio.plugin",
    "behave.fixture",
    "litestar._kwargs.dependencies",
}
_ANYIO_FIXTURE_RUNNER = "_run_tests_and_fixtures"  # a function, in a module that runs much else


def yielding_opener(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the generator that owns the block which `frame` is entering, if it can yield inside it.

    A generator that serves as a context manager, a fixture or a dependency hands its block on, and so owns none.
    """
    while frame:
        if frame.f_code.co_name in ENTERING:
            frame = frame.f_back
            continue
        if not frame.f_code.co_flags & GENERATORS:
            return None
        driver = _driver_of(frame)
        if driver and driver.f_code.co_name in ENTERING and not _SINGLE_STEPS.isdisjoint(driver.f_code.co_names):
            frame = driver
            continue
        if _module_of(frame).startswith("rlj_om.") or (driver and _sets_up_fixtures(driver)):
            return None
        # With no `with` on this line, as for an ExitStack, the block may last for any time.
        return frame if _yields_by_with_line(frame.f_code).get(frame.f_lineno, True) else None
    return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _driver_of(generator: FrameType) -> FrameType | None:
    """Return the frame that is running a generator, looking through generators that only pass its items on."""
    frame = generator.f_back
    while frame and frame.f_code.co_flags & GENERATORS and _yields_straight_after(frame.f_code, frame.f_lasti):
        frame = frame.f_back
    return frame


@lru_cache(maxsize=1024)
def _yields_straight_after(code: CodeType, offset: int) -> bool:
    """Tell whether a generator goes from the instruction at `offset` to a `yield`, with no call or test between."""
    for before, instruction in pairwise(dis.get_instructions(code)):
        is_same_call = before.opname == "PRECALL" and before.offset <= offset  # Python 3.11 has two for each call
        if instruction.offset <= offset or is_same_call:
            continue
        if instruction.offset in _yield_offsets(code):
            return True
        # CALL_INTRINSIC is the interpreter's own work, as in an async `yield`. _IF_ marks a conditional jump.
        is_call = instruction.opname.startswith("CALL") and "INTRINSIC" not in instruction.opname
        if is_call or "_IF_" in instruction.opname:
            break
    return False


def _sets_up_fixtures(driver: FrameType) -> bool:
    """Tell whether a frame is a framework's that runs a generator as a fixture or a dependency."""
    module = _module_of(driver)
    is_anyio_fixture = module.startswith("anyio._backends.") and driver.f_code.co_name == _ANYIO_FIXTURE_RUNNER
    return module in _SETUP_MODULES or is_anyio_fixture


def is_on_stack(generator: FrameType) -> bool:
    """Tell whether the running code is a generator's own, or has been called by it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not generator:
        frame = frame.f_back
    return frame is generator


def is_at_yield(generator: FrameType) -> bool:
    """Tell whether a generator has yielded to its caller, and is neither running nor awaiting."""
    if generator.f_back is not None:
        return False
    offsets = _yield_offsets(generator.f_code)
    return generator.f_lasti in offsets or generator.f_lasti - 2 in offsets  # newer Pythons point just after it


@lru_cache(maxsize=1024)
def _yield_offsets(code: CodeType) -> frozenset[int]:
    """Return where a generator's bytecode yields. An `await` is compiled to a yield too, after a SEND."""
    can_await = code.co_flags & inspect.CO_ASYNC_GENERATOR
    return frozenset(
        instruction.offset
        for before, instruction in pairwise(dis.get_instructions(code))
        if instruction.opname == "YIELD_VALUE" and not (can_await and before.opname == "SEND")
    )


@lru_cache(maxsize=1024)
def _yields_by_with_line(code: CodeType) -> dict[int | None, bool]:
    """Return, for the line of each `with` in a generator, whether there is a `yield` in its body."""
    # A statement is in the body if an exception there would reach the handler that calls `__exit__`.
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    reached: set[int] = set()
    offsets = list(_yield_offsets(code))
    for offset in offsets:
        targets = {handler.target for handler in handlers if handler.start <= offset < handler.end} - reached
        reached |= targets
        offsets += targets
    found: dict[int | None, bool] = {}
    for first, second in pairwise(dis.get_instructions(code)):
        if second.opname == "WITH_EXCEPT_START" and second.positions:
            line = second.positions.lineno
            found[line] = found.get(line, False) or first.offset in reached
    return found
