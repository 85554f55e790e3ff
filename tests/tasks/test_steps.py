import errno

import pytest

from vendimia.errors import TransientError, UserError
from vendimia.tasks import steps


@pytest.mark.parametrize(
    ("error", "failures", "calls"),
    [
        (TransientError("busy"), 2, 3),
        (TransientError("busy"), 3, 3),
        (UserError("wrong"), 3, 1),
        (OSError(errno.ENOSPC, "full"), 3, 1),
    ],
)
def test_outside_a_flow_only_what_may_pass_is_tried_again(monkeypatch, error, failures, calls):
    monkeypatch.setattr(steps, "RETRY_DELAYS", [0, 0])
    made = []

    def step():
        made.append(1)
        if len(made) <= failures:
            raise error
        return "done"

    with steps.retrying():
        [outcome] = steps.call_each({"step@set": step})
    assert (len(made), outcome) == (calls, "done" if failures < calls else error)
