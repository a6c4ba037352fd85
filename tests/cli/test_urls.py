from pathlib import Path

from tests.services.fixtures import minio, url  # noqa: F401


def test_a_database_may_be_a_url(run, url):  # noqa: F811
    assert "no database" in run("compact", url).error
    Path("t.csv").write_text("n\n1\n2\n")
    assert run("import", "t.csv", url, "--json").json == {"rows": 2, "version": 1}
    assert run("head", url, "--json").json == {"n": [1, 2]}
    assert run("verify", url, "--json").json["ok"]
    assert run("import", url, "copy.tw", "--json").json["rows"] == 2
