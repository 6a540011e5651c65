"""Gives each new iterator over a tf.data.Dataset the next epoch, for `reshuffle`."""

from collections.abc import Generator
from contextlib import closing

from readers.batching.iterator import Cutter, iterate_batch_groups
from readers.batching.schedule import steps_between
from readers.loops.epochs import Loops
from readers.loops.request import BatchRequest
from readers.tensorflow.stacks import Stack


def iterate_next_loop(
    loops: Loops, request: BatchRequest, *, cut_batches: Cutter
) -> Generator[list[Stack], None, None]:
    """Yields the stacks of the next of the `loops`, and finishes that loop exactly when its last batch is taken.

    tf.data asks for a stack only when it needs the stack's first batch. So the last batch gets a stack of its own.
    """
    loop = loops.next_loop(request)
    remaining = steps_between(loop.config.start, loop.config.stop)
    with closing(iterate_batch_groups(loop.config, cut_batches=cut_batches)) as groups:
        for stacks in groups:
            remaining -= sum(stack.batches for stack in stacks)
            if stacks and not remaining:
                *earlier, last = stacks
                yield [*earlier, last.select(slice(-1))] if last.batches > 1 else earlier
                loops.finish(loop)
                yield [last.select(slice(-1, None))]
                return
            yield stacks
            del stacks  # Free them before the next ones arrive.
    loops.finish(loop)  # The loop was empty, or steps with only damaged records were left out.
