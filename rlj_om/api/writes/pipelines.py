"""Writes queued in a redis-py pipeline, as redis-om's `pipeline=` allows."""

from contextvars import copy_context
from typing import Any

import redis

from rlj_om.api.connection import catalog_of
from rlj_om.api.writes import changes
from rlj_om.errors import QueryError
from rlj_om.transactions.block import current
from rlj_om.wire.drivers import run
from rlj_om.wire.server import ScriptCall
from rlj_om.write.intents import Intent


def queue(pipeline: Any, intent: Intent, *others: Intent) -> Any:
    """Holds the intent's place among the commands. All of a pipeline's intents run as one script.

    Returns the result where there is one already, and otherwise None.
    """
    if not isinstance(pipeline, redis.client.Pipeline):
        raise QueryError("pipeline= takes the pipeline of a redis.Redis. Elsewhere, use rlj_om.transaction().")
    _refuse_in_transaction()
    if pipeline.watching and not pipeline.explicit_transaction:  # it runs commands at once until multi()
        run(changes.commit([intent, *others]))
        return intent.result
    intents = list(map(changes.detached, (intent, *others)))
    catalog, context = catalog_of(intent.table), copy_context()
    earlier = next((options for _, options in reversed(pipeline.command_stack) if "rlj_intents" in options), None)
    if earlier and earlier["rlj_catalog"] is not catalog:
        raise QueryError(
            "The writes of one pipeline must be for one database and prefix. Give the models the same "
            "Meta.database, and queue them in one using() block."
        )
    pipeline.execute_command("ECHO", "", rlj_intents=intents, rlj_catalog=catalog)  # type: ignore[no-untyped-call]
    # They go to the tenant that they were queued for, wherever the pipeline is run.
    vars(pipeline)["execute"] = lambda raise_on_error=True: (
        _refuse_in_transaction() or context.run(_execute, pipeline, raise_on_error)
    )
    return None


def _refuse_in_transaction() -> Any:
    if current():
        raise QueryError("A pipeline's writes cannot join the transaction that is open. Leave out pipeline=.")


def _execute(pipeline: Any, raise_on_error: bool) -> list[Any]:
    del pipeline.execute
    stack = pipeline.command_stack
    intents = {place: options["rlj_intents"] for place, (_, options) in enumerate(stack) if "rlj_intents" in options}
    results: list[Any] = []

    def carry(call: ScriptCall) -> bool:
        if results:  # the pipeline has run; what is left to do goes the usual way
            return False
        stack[min(intents)] = (call.command(by_source=True), {})
        results.extend(pipeline.execute(raise_on_error=False))
        reply = results[min(intents)]
        return isinstance(reply, list) and reply[0] in ("ok", b"ok")

    try:
        run(changes.commit([intent for group in intents.values() for intent in group], carry))
        results = results or pipeline.execute(raise_on_error=False)
    finally:
        pipeline.reset()
    for place, (intent, *_) in intents.items():
        # As the commands that redis-om queues would answer.
        results[place] = intent.result if isinstance(intent.result, int | None) else True
    for error in (item for item in results if raise_on_error and isinstance(item, Exception)):
        raise error
    return results
