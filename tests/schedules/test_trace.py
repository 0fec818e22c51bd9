from pathlib import Path

import pytest

import easyfl_ext
from easyfl_ext.clock.trace import read_trace

pytest.importorskip("pyarrow")


def test_a_misspelt_column_is_refused_and_another_is_passed_over():
    options = easyfl_ext.load_config({"clock.speeds": "trace.csv"}).clock
    Path("trace.csv").write_text("device,step_seconds,bandwith\nx,1,2\n")
    with pytest.raises(easyfl_ext.DataError, match=r"'bandwith' would not be used.*Did you mean 'bandwidth'"):
        read_trace(options)
    Path("trace.csv").write_text("device,step_seconds,bandwidth,maker\nx,1,2,acme\n")
    assert read_trace(options)[0]["x"].upload == 2
