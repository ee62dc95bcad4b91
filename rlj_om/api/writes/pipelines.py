"""Writes queued in a redis-py pipeline, as redis-om's `pipeline=` allows."""

from typing import Any

import redis

from rlj_om.api.connection import catalog_of
from rlj_om.api.writes import changes
from rlj_om.errors import QueryError
from rlj_om.transactions.block import current
from rlj_om.wire.drivers import run
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.wire.server import ScriptCall
from rlj_om.write.intents import Intent


def queue(pipeline: Any, intent: Intent, *others: Intent) -> Any:
    """Add a placeholder for the intents to the pipeline. All of a pipeline's intents later run as one script.

    Return the result if the write was done at once, and otherwise None.
    """
    if not isinstance(pipeline, redis.client.Pipeline):
        raise QueryError("pipeline= takes the pipeline of a redis.Redis. Elsewhere, use rlj_om.transaction().")
    _refuse_in_transaction()
    if pipeline.watching and not pipeline.explicit_transaction:  # it runs commands at once until multi()
        run(changes.commit([intent, *others]))
        return intent.result
    intents = list(map(changes.with_copied_values, (intent, *others)))
    catalog, context = catalog_of(intent.table), context_of_call()
    earlier = next((options for _, options in reversed(pipeline.command_stack) if "rlj_intents" in options), None)
    if earlier and earlier["rlj_catalog"] is not catalog:
        raise QueryError(
            "The writes of one pipeline must be for one database and prefix. Give the models the same "
            "Meta.database, and queue them in one using() block."
        )
    pipeline.execute_command("ECHO", "", rlj_intents=intents, rlj_catalog=catalog)  # type: ignore[no-untyped-call]

    # They go to the tenant that they were queued for, wherever the pipeline is run.
    def execute(raise_on_error: bool = True) -> list[Any]:
        _refuse_in_transaction()
        return context.run(_execute, pipeline, raise_on_error)

    vars(pipeline)["execute"] = execute
    return None


def _refuse_in_transaction() -> None:
    if current():
        raise QueryError("A pipeline's writes cannot join the transaction that is open. Leave out pipeline=.")


def _execute(pipeline: Any, raise_on_error: bool) -> list[Any]:
    """Run a pipeline with the write script in place of its first placeholder, and return each command's result."""
    del pipeline.execute
    stack = pipeline.command_stack
    intents = {place: options["rlj_intents"] for place, (_, options) in enumerate(stack) if "rlj_intents" in options}
    results: list[Any] = []

    def send_with_pipeline(call: ScriptCall) -> bool:
        """Send the script with the pipeline's own commands, the first time only. Say whether it succeeded."""
        if results:  # the pipeline has run; what is left to do goes the usual way
            return False
        stack[min(intents)] = (call.command(by_source=True), {})
        results.extend(pipeline.execute(raise_on_error=False))
        reply = results[min(intents)]
        return isinstance(reply, list) and reply[0] in ("ok", b"ok")

    try:
        run(changes.commit([intent for group in intents.values() for intent in group], send_with_pipeline))
        results = results or pipeline.execute(raise_on_error=False)
    finally:
        pipeline.reset()
    for place, (intent, *_) in intents.items():
        # As the commands that redis-om queues would answer.
        results[place] = intent.result if isinstance(intent.result, int | None) else True
    errors = [result for result in results if isinstance(result, Exception)]
    if errors and raise_on_error:
        raise errors[0]
    return results
