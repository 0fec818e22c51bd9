import pytest

from easyfl_ext.tracking import pictures


@pytest.mark.parametrize(("tasks", "numbers", "names"), [(3, 9, 3), (64, 0, 32), (300, 0, 60)])
def test_a_heat_map_is_of_bounded_size(tasks, numbers, names):
    row = {f"t{place}": place / tasks for place in range(tasks)}

    figure = pictures.heat_map(dict.fromkeys(row, row), "affinity")

    axes = figure.axes[0]
    assert figure.bbox.width * figure.bbox.height < 2_000_000
    assert (len(axes.texts), len(axes.get_yticks())) == (numbers, names)
    assert axes.images[0].get_array().shape == (tasks, tasks)
