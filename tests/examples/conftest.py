"""Running a worked example as a program, or loading its functions."""

import importlib.util
import re
import signal
import sys

import pytest
from PIL import Image

from harness import ROOT, Python, run_python, wait_until

OPTIONS = {"env": {"CUDA_VISIBLE_DEVICES": ""}}


class Example:
    def __init__(self, name, folder, monkeypatch):
        self.path, self.folder = ROOT / "examples" / f"{name}.py", folder
        self._monkeypatch = monkeypatch
        spec = importlib.util.spec_from_file_location(name, self.path)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def quick(self, *arguments, into="unbroken", ranks=1):
        """Return what `--quick` prints. It must warn of nothing, plot, and end on a digest."""
        launch = ("-m", "samerun", "launch", "-n", ranks) if ranks > 1 else ()
        code, output = run_python(*launch, *self._command(arguments, into), **OPTIONS)
        output = re.sub("Matplotlib is building the font cache.*\n", "", output)  # once a machine
        assert (code, "Warning" in output) == (0, False), output
        assert re.fullmatch("digest [0-9a-f]{64}", output.splitlines()[-1]), output
        [plot] = (self.folder / into).rglob("*.png")
        with Image.open(plot) as picture:
            assert picture.convert("L").getextrema() == (0, 255)
        return output

    def killed_and_resumed(self, *arguments, once_there_is, ranks):
        """Kill `--quick` once it has written such a file, and finish it on `ranks`."""
        with Python(*self._command(arguments, "resumed"), **OPTIONS) as job:

            def is_time():
                assert job.process.poll() is None, job.output
                return any((self.folder / "resumed").glob(once_there_is))

            wait_until(is_time, once_there_is)
        assert job.process.returncode == -signal.SIGKILL
        assert not any((self.folder / "resumed").rglob("*.png"))
        output = self.quick(*arguments, into="resumed", ranks=ranks)
        return output.replace(str(self.folder / "resumed"), str(self.folder / "unbroken"))

    def refusal(self, *arguments):
        """Return the message with which the script exits, before it has written anything."""
        self._monkeypatch.setattr(sys, "argv", [*map(str, self._command(arguments, "refused"))])
        with pytest.raises(SystemExit) as raised:
            self.module.main()
        assert not (self.folder / "refused").exists()
        return raised.value.code

    def _command(self, arguments, into):
        return self.path, *arguments, "--quick", "--folder", self.folder / into


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    """The script that the test file names in `SCRIPT`."""
    return Example(request.module.SCRIPT, tmp_path, monkeypatch)
