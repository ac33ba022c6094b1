import pytest

from tests.docs import examples

pytestmark = pytest.mark.mpi(min_size=8)


@pytest.mark.parametrize("source", examples("python"))
def test_an_example_runs(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(source, "example.py", "exec"), {"__name__": "__main__"})
