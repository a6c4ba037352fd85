import pytest


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, data in files.items():
            path = tmp_path / "pictures" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return tmp_path / "pictures"

    return folder
