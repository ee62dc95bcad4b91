"""Sets the context variables of a `with` block, and refuses the calls that a generator's block would wrongly cover.

A generator shares its caller's context, so a block that is open at a `yield` would cover the caller's loop too. Python
gives no notice of a `yield`. So the context lists such blocks, and each call asks where their generators are. The list
is empty in a program that has none.
"""

import inspect
from contextvars import Context, ContextVar, Token, copy_context
from types import FrameType
from typing import Any, NamedTuple

from rlj_om.errors import QueryError
from rlj_om.wire import generator_frames, waiting_tasks


class _Setting(NamedTuple):
    """A block's value for one variable."""

    block: "OpenBlock"
    token: Token[Any]
    is_lost: bool = False  # a block around the generator's has ended first, and has put its own old value back


# Those of generators' blocks, and of the blocks that were opened after one. The latest is last.
_settings: ContextVar[tuple[_Setting, ...]] = ContextVar("rlj_om.generator_blocks", default=())


class OpenBlock:
    """Gives context variables new values until `close`. `entering` is the frame of the block's `__enter__`."""

    def __init__(self, values: dict[ContextVar[Any], Any], entering: FrameType | None) -> None:
        self.generator = generator_frames.yielding_opener(entering)  # None once the block has ended
        self.is_generators = self.generator is not None
        self.has_ended = False
        self.overridden: list[OpenBlock] = []  # those of waiting generators, whose values this one replaces
        earlier = _settings.get() and _undo_ended_blocks()
        self._tokens = [variable.set(value) for variable, value in values.items()]
        if earlier or self.generator:
            self._task = waiting_tasks.current_task()
            self.overridden = [each.block for each in earlier if each.token.var in values and each.block.is_at_yield]
            _settings.set((*earlier, *(_Setting(self, token) for token in self._tokens)))

    @property
    def is_at_yield(self) -> bool:
        return self.generator is not None and generator_frames.is_at_yield(self.generator)

    @property
    def is_on_stack(self) -> bool:
        return self.generator is not None and generator_frames.is_on_stack(self.generator)

    def is_callers_own(self) -> bool:
        """Tell whether the running code is the generator's, or is a task or thread that the generator is waiting for.

        Any other task may have been started by the generator's caller, during a `yield`.
        """
        if self.is_on_stack:
            return True
        if self.generator is None or self.is_at_yield:
            return False
        is_async = self.generator.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        return not is_async or self._task is None or waiting_tasks.is_awaited_by(self._task)

    def close(self) -> bool:
        """Put the old values back. Return False if the block ends in a context that it did not cover."""
        self.has_ended, self.generator = True, None
        settings = _settings.get()
        if self.is_generators:
            _undo_ended_blocks()
            return any(each.block is self for each in settings)
        if not all(map(_reset, self._tokens)):
            return False
        if settings:
            self._leave(settings)
        return True

    def _leave(self, settings: tuple[_Setting, ...]) -> None:
        """Take this block off the list, and mark the later settings that its end has undone."""
        start = next((place for place, each in enumerate(settings) if each.block is self), 0)
        variables = [token.var for token in self._tokens]
        later = [each for each in settings[start:] if each.block is not self]
        marked = [each._replace(is_lost=True) if each.token.var in variables else each for each in later]
        _settings.set((*settings[:start], *marked))
        _undo_ended_blocks()


def _reset(token: Token[Any]) -> bool:
    """Put a variable's old value back, and return True, if this is the context in which it was set."""
    try:
        token.var.reset(token)
    except (ValueError, RuntimeError):  # the second is for a token that has been used, in its own context
        return False
    return True


def _undo_ended_blocks() -> tuple[_Setting, ...]:
    """Put back the values from before the generators' blocks that have ended, and return the settings that are left.

    A block cannot always do that itself. The event loop closes an abandoned async generator in another task, and a
    generator may be closed while a later block is in force.
    """
    kept: list[_Setting] = []
    for setting in reversed(_settings.get()):
        is_in_force = not any(later.token.var is setting.token.var and not later.is_lost for later in kept)
        has_ended = setting.block.is_generators and setting.block.has_ended
        if not (has_ended and (setting.is_lost or (is_in_force and _reset(setting.token)))):
            kept.insert(0, setting)
    _settings.set(left := tuple(kept))
    return left


def refuse_leaked_block() -> None:
    """Raise QueryError if a generator's block covers other code than its own, or has ceased to cover the generator."""
    if not _settings.get():
        return
    settings = _undo_ended_blocks()
    in_force = {each.token.var: each.block for each in settings if not each.is_lost}
    if any(block.is_generators and not block.is_callers_own() for block in in_force.values()):
        raise QueryError(
            "A generator has a using(), transaction() or autonomous() block around a `yield`, and that block would "
            "cover this call too, which is not the generator's or one that it is awaiting. End the block before the "
            "`yield`, or open it around the loop. If it is meant for the caller, use @contextmanager."
        )
    displaced = [each.block for each in settings if each.is_lost]
    displaced += [block for each in settings for block in each.block.overridden]
    if any(block.is_on_stack for block in displaced):
        raise QueryError(
            "This generator's using(), transaction() or autonomous() block no longer covers it, since its caller has "
            "begun or ended such a block during a `yield`. End the generator's block before the `yield`."
        )


def context_of_call() -> Context:
    """Return a copy of the context for a call's later work, which goes on whatever any generator does meanwhile."""
    context = copy_context()
    if _settings.get():
        context.run(_settings.set, ())
    return context
