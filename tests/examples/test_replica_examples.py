"""examples/hospitals.py and examples/diloco.py, on patients and text that are made here."""

import contextlib
import io
import random
import runpy
import shutil
import sys

import pytest

import forked
from harness import ROOT

pytestmark = pytest.mark.slow

HOSPITALS = "cleveland", "hungarian", "switzerland", "va"


def printed(script, *arguments_by_rank):
    """Run an example with one rank for each list of arguments, and return rank 0's lines."""
    path = str(ROOT / "examples" / script)

    def main(rank):
        sys.argv = [path, *map(str, arguments_by_rank[rank])]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(path, run_name="__main__")
        return output.getvalue().splitlines()

    first, *others = forked.values(len(arguments_by_rank), main)
    assert not any(others)
    return first


def write_patients(folder):
    """Each hospital sees its illness in another column, so none can learn them all alone."""
    draw = random.Random(0)
    folder.mkdir()
    for hospital, (column, value) in zip(
        HOSPITALS, [(0, 85), (3, 190), (4, 420), (9, 4)], strict=True
    ):
        lines = []
        for _ in range(draw.randrange(80, 160)):
            row = [55, draw.randrange(2), 3, 130, draw.choice([0, 240]), "?", 0, 140, 0, 1]
            if is_ill := draw.randrange(2):
                row[column] = value
            lines.append(",".join(map(str, [*row, "?", "?", "?", 2 * is_ill])) + "\n")
        (folder / f"processed.{hospital}.data").write_text("".join(lines))


def test_hospitals_learn_more_together_and_the_same_at_sites_that_share_no_file(tmp_path):
    write_patients(data := tmp_path / "heart")
    header, *rows, digest = printed("hospitals.py", [data, "--folder", tmp_path / "simulated"])
    overall = {row.split()[0]: float(row.split()[-1].rstrip("%")) for row in rows}
    assert list(overall) == [*HOSPITALS, "pooled", "federated"]
    assert overall["federated"] == overall["pooled"] == 100
    assert max(overall[hospital] for hospital in HOSPITALS) < 80

    sites = []
    for hospital in reversed(HOSPITALS):
        (site := tmp_path / hospital).mkdir()
        shutil.move(data / f"processed.{hospital}.data", site)
        sites.append([site, "--site", hospital, "--folder", site / "runs"])
    assert printed("hospitals.py", *sites) == [header, rows[-1], digest]


@pytest.mark.parametrize("bits", [[], ["--bits", 8]], ids=["floats", "8 bits"])
def test_diloco_learns_and_goes_on_with_two_ranks_to_the_unbroken_digest(tmp_path, bits):
    def job(folder, rounds):
        sizes = "--rounds", rounds, "--local-steps", 3
        return [ROOT / "LICENSE", "--folder", tmp_path / folder, *sizes, *bits]

    *rounds, validation, _, digest = printed("diloco.py", job("unbroken", 3))
    first, second, third = (float(line.split()[-1]) for line in rounds)
    assert first > second > third
    assert printed("diloco.py", job("resumed", 1))[0] == rounds[0]
    *resumed, _, last = printed("diloco.py", *[job("resumed", 3)] * 2)
    assert [*resumed, last] == [*rounds[1:], validation, digest]
