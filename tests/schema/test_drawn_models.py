"""Drawn models, over pydantic's types, aliases, validators and serializers.

Each row reads back equal, or its refusal names the field and a cause that the field really has.
"""

import random
from collections import Counter

from tests.support.drawn_models import MODELS, check_model


def test_each_row_reads_back_equal_or_is_refused_truly(each_backend):
    base, outcomes = each_backend.base(), Counter()
    for seed in range(MODELS):
        outcomes.update(check_model(random.Random(seed), base, flat=False))
    assert outcomes["saved"] > outcomes["refused"] > 0
