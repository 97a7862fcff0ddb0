"""A report of many protocols gives each a panel, and shows two settings as a heat map."""

import itertools

from relive.training.studies import pictures, tables

from .study_parts import row


def grid(rates, sizes):
    return [
        row(protocol=f"der batch_size={size} learning_rate={rate}", seed=seed, score=size + seed)
        for rate, size, seed in itertools.product(rates, sizes, (0, 1))
    ]


def test_fifty_protocols_get_a_titled_panel_each_and_no_legend():
    [figure] = pictures.learning_curves(grid([0.1, 0.2, 0.3, 0.4, 0.5], range(1, 11)))
    assert len({axes.get_title("left") for axes in figure.axes}) == 50
    assert not any(axes.get_legend() for axes in figure.axes)


def test_two_settings_make_a_heat_map_in_the_order_of_their_numbers():
    [figure] = pictures.heat_maps(grid([0.01, 0.001], [128, 16, 8])[:-2])
    axes = figure.axes[0]
    assert [tick.get_text() for tick in axes.get_yticklabels()] == ["8", "16", "128"]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0.001", "0.01"]
    assert axes.images[0].get_array().tolist() == [[None, 8.5], [16.5, 16.5], [128.5, 128.5]]


def test_one_setting_makes_none():
    assert pictures.heat_maps(grid([0.01], [8, 16, 32])) == []


def test_the_table_is_in_the_order_of_the_numbers_too():
    lines = tables.results(grid([0.01], [128, 16, 8])).lines
    assert [line[1].split()[1] for line in lines] == [f"batch_size={n}" for n in (8, 16, 128)]
