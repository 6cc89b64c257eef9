import numpy as np


def assert_same_table(actual, expected):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=1e-3, atol=1e-6, err_msg=name)
        else:
            assert actual[name].tolist() == values.tolist(), name
