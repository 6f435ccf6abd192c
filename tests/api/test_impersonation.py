from pathlib import Path

import pytest
import yaml

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def test_a_kubeconfig_that_acts_as_another_user_has_only_that_users_rights(plane, tmp_path):
    config = yaml.safe_load(Path(plane.kubeconfig).read_text())
    extra = {"example.com/team": ["a", "b"]}
    config["users"][0]["user"] |= {
        "as": "alice",
        "as-uid": "7",
        "as-groups": ["ml", "staff"],
        "as-user-extra": extra,
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    async with Kube.connect(Target(str(tmp_path / "config"))) as kube:
        assert yaml.safe_load(await kube.post(REVIEWS, {}))["status"]["userInfo"] == {
            "username": "alice",
            "uid": "7",
            "groups": ["ml", "staff", "system:authenticated"],
            "extra": extra,
        }
        with pytest.raises(KubeError, match='User "alice" cannot list'):
            await kube.list(paths.NODES, dict)
