import asyncio
import itertools

import numpy as np

from inferbus_loadtest.tune.answers import Answers


async def test_an_output_that_depends_on_its_batch_is_found_and_one_that_always_varies_is_not():
    batch, counter, batches = [], itertools.count(1), False

    async def ask(x):
        batch.append(x)
        await asyncio.sleep(0)
        rows = batch if batches else [x]
        outputs = {"centred": x - np.mean(rows), "rounded": x + 1e-4 * len(rows), "sampled": next(counter) ** 2.0}
        return {name: np.array([value]) for name, value in outputs.items()}

    answers = await Answers.learn([lambda x=x: ask(x) for x in (1.0, 2.0, 9.0)], patience_s=60)
    assert (answers.compared, await answers.changed()) == ({"centred", "rounded"}, [])
    batches = True
    assert await answers.changed() == ["centred"]
