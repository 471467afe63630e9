"""examples/fairness.py, on a census that is made here, and its bounds beside other ways to them."""

import gzip
import itertools
import re

import numpy as np
import pytest

from reading import SAMPLE_FILES

SCRIPT = "fairness"
SHARES, ERRORS = np.array([0.3, 0.04, 0.46, 0.2]), np.array([0.02, 0.45, 0.1, 0.38])


def people(count, end, seed):
    rng = np.random.default_rng(seed)
    for cell in rng.choice(4, count, p=SHARES):
        sex, income = ("Female", "Male")[cell // 2], ("<=50K", ">50K")[cell % 2]
        work, hours = rng.choice(["Private", "?"]), rng.integers(20, 45) + 15 * (cell % 2)
        yield (
            f"{rng.integers(17, 90)}, {work}, 7751, HS-grad, 9, Divorced, Sales, Wife, White, "
            f"{sex}, 0, 0, {hours}, Cuba, {income}{end}\n"
        )


@pytest.fixture
def census(tmp_path):
    (folder := tmp_path / "adult").mkdir()
    (folder / "adult.data").write_text("".join(people(20_000, "", 0)) + "\n")
    (folder / "adult.test").write_text("|1x3 Cross validator\n" + "".join(people(1003, ".", 1)))
    return folder


def table(output):
    rows = re.findall(r"(?m)^  (shares|people) +([\d.]+) +3,000 (.*)", output)
    return {(name, float(rho)): [*map(float, rest.split())] for name, rho, rest in rows}


@pytest.mark.slow
def test_it_counts_each_row_and_certifies_the_same_after_a_kill_and_a_resize(example, census):
    output, text = example.quick(census), (census / "adult.test").read_text()
    for sex, income in itertools.product(["Female", "Male"], ["<=50K", ">50K"]):
        count = len(re.findall(f" {sex}, .*{income}", text))
        assert re.search(f"  {sex}, {income} +{count} rows", output)
    assert len(table(output)) == 6
    for worst, bound, with_sampling_error in table(output).values():
        assert 0.9 * bound < worst <= bound < with_sampling_error
    midway = "quick-*/seed-0/checkpoints/step-00000050"
    assert example.killed_and_resumed(census, once_there_is=midway, ranks=3) == output


@pytest.mark.slow
@pytest.mark.skipif(not (SAMPLE_FILES / "adult").exists(), reason="needs SAMERUN_SAMPLE_FILES")
def test_it_reads_ucis_own_files(example):
    output = example.quick(SAMPLE_FILES / "adult", "--loss", "brier")
    assert re.findall(r"([\d,]+) rows", output) == ["4,831", "590", "7,604", "3,256"]
    assert "No fair distribution is within 0.0809." in output


def fair_grid():
    k, r = np.meshgrid(*[np.linspace(0, 1, 801)] * 2)
    return np.stack([k * r, k * (1 - r), (1 - k) * r, (1 - k) * (1 - r)], axis=-1).reshape(-1, 4)


def test_the_nearest_fair_distribution_is_that_of_a_fine_grid(example):
    on_grid = np.sqrt(1 - np.sqrt(fair_grid() * SHARES).sum(axis=1)).min()
    assert on_grid - 1e-4 < example.module.nearest_fair(SHARES)[0] <= on_grid


@pytest.mark.parametrize("rho", [0.08, 0.1, 0.3, 0.5, 0.8])
def test_the_first_bound_lies_just_above_a_fine_grid(example, rho):
    q = fair_grid()
    on_grid = (q @ ERRORS)[np.sqrt(q * SHARES).sum(axis=1) >= 1 - rho**2].max()
    assert on_grid <= example.module.certify(SHARES, ERRORS[:, None], 1, rho) < on_grid + 5e-4


@pytest.mark.parametrize("rho", [0.1, 0.3, 0.5])
def test_the_second_bound_lies_just_above_the_worst_error_rates_that_a_solver_finds(example, rho):
    """For the error, a shift of a cell is another error rate, so no formula for it is needed."""
    from scipy.optimize import minimize

    def shares(x):
        return np.outer([x[0], 1 - x[0]], [x[1], 1 - x[1]]).ravel()

    def slack(x):
        overlaps = np.sqrt(ERRORS * x[2:]) + np.sqrt((1 - ERRORS) * (1 - x[2:]))
        return np.sqrt(SHARES * shares(x)) @ overlaps - (1 - rho**2)

    found = minimize(
        lambda x: -shares(x) @ x[2:],
        [0.34, 0.76, *ERRORS],
        bounds=[(1e-3, 1 - 1e-3)] * 6,
        constraints={"type": "ineq", "fun": slack},
    )
    assert found.success
    shifts = example.module.shifts(ERRORS, np.sqrt(ERRORS * (1 - ERRORS)), 1)
    assert -found.fun <= example.module.certify(SHARES, *shifts, rho) < -found.fun + 3e-3


def test_a_shift_bounds_the_papers_formula_for_any_loss(example):
    mean, variance, most = 0.6, 0.3, 2
    [losses], overlaps = example.module.shifts(np.array([mean]), np.sqrt([variance]), most)
    for x in np.linspace(1 / (1 + (most - mean) ** 2 / variance), 1, 50):
        c = most - mean - variance / (most - mean)
        papers = mean + 2 * np.sqrt(x * (1 - x) * variance) + (1 - x) * c
        assert papers - 1e-12 < losses[overlaps >= np.sqrt(x)].max() < papers + 5e-3


@pytest.mark.slow
def test_only_the_bounds_with_sampling_error_hold_for_the_population(example):
    def bounds(rows, wrong):
        totals = {"rows": rows, "loss": wrong, "square": wrong}
        return np.array([*example.module.certificates(totals, 1, 0.2).values()])

    rng, truth = np.random.default_rng(0), bounds(1e9 * SHARES, 1e9 * SHARES * ERRORS)
    assert (truth[:, 1] - truth[:, 0] < 2e-3).all()  # The error goes to 0 with more rows.
    samples = [rng.multinomial(2000, SHARES) for _ in range(20)]
    holds = np.array([bounds(n, rng.binomial(n, ERRORS)) >= truth[:, :1] for n in samples])
    assert holds[..., 1].all()
    assert not holds[..., 0].all(axis=0).any()


def test_the_sampling_error_is_that_of_a_case_worked_out_apart(example):
    """Four cells of 1,000 rows with an error of 0.1, where ln(9 / 0.05) = 5.193.

    The mean rises by sqrt(5.193 / 2000) to 0.151, the deviation from 0.3002 by sqrt(10.386 / 999)
    to 0.4021, and the distance from 0.1 by sqrt((3 ln 4001 + 5.193) / 8000) to 0.1613. The cells
    are alike, so all shift by that distance: x = (1 - 0.1613²)², which gives 0.3623.
    """
    totals = {"rows": np.full(4, 1000), "loss": np.full(4, 100), "square": np.full(4, 100)}
    bounds = example.module.certificates(totals, 1, 0.1)
    assert bounds["shares"][1] == pytest.approx(0.151, abs=1e-4)
    assert 0.3623 <= bounds["people"][1] < 0.3623 + 2e-3


@pytest.mark.parametrize("rate", [0.0, 0.5, 1.0])
def test_a_loss_that_is_the_same_in_every_cell_is_its_own_first_bound(example, rate):
    totals = {"rows": 100 * SHARES, "loss": 100 * SHARES * rate, "square": 100 * SHARES * rate}
    [first, _], [second, _] = example.module.certificates(totals, 1, 0.3).values()
    assert first == rate <= second <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--loss", "cross-entropy"], "is unbounded"),
        (["--rho", 0.3, 0.01], r"--rho 0.01 .* No fair distribution lies within 0\.0"),
        (["--rho", 1.5], "no Hellinger distance is above 1"),
        (["--rho", "nan"], "cannot be certified"),
    ],
)
def test_what_cannot_be_certified_is_refused(example, census, arguments, message):
    assert re.search(message, example.refusal(census, *arguments))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.partition("\n")[2],
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(", ", ",").replace("K.", "K"),
        lambda text: text.replace(" 9, ", " 9.0, "),
        lambda text: ",".join("abcdefghijklmno") + "\n" + text.partition("\n")[2],
    ],
    ids=["no comment", "from Windows", "tidied", "floats", "a header"],
)
def test_a_file_that_was_saved_again_gives_the_same_rows(example, census, save):
    def rows():
        columns, cells = example.module.read(census, "adult.test")
        return [each.tolist() for each in (*columns[:14], cells)]

    expected, path = rows(), census / "adult.test"
    assert len(expected[0]) == 1003
    path.with_name("adult.test.gz").write_bytes(gzip.compress(save(path.read_text()).encode()))
    path.unlink()
    assert rows() == expected


def test_a_category_that_only_the_test_file_has_is_warned_of(example, census):
    path = census / "adult.test"
    path.write_text(path.read_text().replace("Cuba", "cuba", 1))
    known, _ = example.module.read(census, "adult.data")
    with pytest.warns(UserWarning, match=r"No training row has \['cuba'\]"):
        example.module.encode(*example.module.read(census, "adult.test"), training=known)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "There is no .*adult.test"),
        (lambda text: "", "adult.test"),
        (lambda text: text[:-30], "adult.test"),
        (lambda text: text.replace("Cuba, ", ""), "has 14 columns"),
        (lambda text: text.replace(" 9, ", " ?, ", 1), "adult.test"),
        (lambda text: text.replace(" 9, ", " nine, "), "Column 5 of"),
        (lambda text: text.replace("Male", "M", 1), "has the sex and income 'M, "),
        (lambda text: text.replace("Female", "Male"), "fewer than 2 rows of"),
    ],
    ids=["missing", "empty", "cut short", "a column less", "null", "a word", "a sex", "one sex"],
)
def test_wrong_data_is_refused(example, census, damage, message):
    path = census / "adult.test"
    path.write_text(damage(path.read_text())) if damage else path.unlink()
    assert re.search(f"(?s){message}.*Pass the folder with", example.refusal(census))
