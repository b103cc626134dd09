"""Each test here runs on a pretended GPU, and again, with the mark `gpu`, on a real one."""

import pytest

from kit.gpu import Rig


@pytest.fixture(scope="module", params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("gpu"), is_fake=request.param == "pretended")
