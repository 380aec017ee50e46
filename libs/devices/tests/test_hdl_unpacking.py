import io
import tarfile

import pytest

from refab_common.errors import BadInput
from refab_devices.hdl.unpacking import _extract


@pytest.mark.parametrize(
    ("name", "complaint"), [("d/" * 1500 + "f", "nest too deeply"), ("f" * 300, "too long")], ids=["deep", "long"]
)
def test_an_archive_with_a_path_that_cannot_be_made_is_refused(tmp_path, name, complaint):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    content.seek(0)
    with pytest.raises(BadInput, match=complaint):
        _extract(content, tmp_path)
    assert not list(tmp_path.iterdir())
