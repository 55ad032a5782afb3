"""`mmoom explain` on a text."""

import io

from mmoom.diagnose.scan import explain_stream


def explain(text):
    return explain_stream(io.StringIO(text))
