"""timm's models give timm's own features, from a folder of weights to a saved model."""

import http.server
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import dcnfis_lib as dc

ARCHITECTURES = {
    "coat_lite_tiny": {},  # shares weights between layers
    "efficientvit_m0": {},  # takes its size as one number
    "fbnetc_100": {},  # has another batch-norm epsilon when pretrained
    "test_vit": {"depth": 2},
    "test_convnext": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "levit_128s": {},
    "mobilevit_xxs": {},
    "mobilenetv3_small_050": {},
    "xcit_nano_12_p16_224": {},
    "repghostnet_050": {},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_features_are_timms_after_saving_and_loading(tree, tmp_path, name):
    (folder := tmp_path / "private weights").mkdir()
    drawn, config = timm.create_model(name, **ARCHITECTURES[name]), timm.models.get_pretrained_cfg(name).to_dict()
    safetensors.torch.save_file({k: v.clone() for k, v in drawn.state_dict().items()}, folder / "model.safetensors")
    about = {"architecture": name, "model_args": ARCHITECTURES[name], "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(about))
    reference = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()

    root = tree({"red": 3, "blue": 3})
    dc.fit(root, f"local-dir:{folder}", "dense", epochs=1, verbose=False).save(path := tmp_path / "a.safetensors")
    folder.rename(tmp_path / "gone")
    pixels = (model := dc.load(path)).pixels(root / "red/0.png")
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    expected = reference((pixels - mean) / std).detach()
    torch.testing.assert_close(model.features(pixels), expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert b"private weights" not in path.read_bytes() and model.explain(pixels).saliency.isfinite().all()


@pytest.mark.parametrize(
    "name, mode", [("resnet18.a1_in1k", "center"), ("convnext_tiny.fb_in22k_ft_in1k_384", "squash")]
)
def test_the_crop_is_timms_and_only_on_request(tree, name, mode):
    data, config = dc.load_data(tree({"red": 3, "blue": 3}, mixed=True)), timm.models.get_pretrained_cfg(name).to_dict()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 12, 3), dtype=np.uint8)).resize((900, 300))
    timms = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config), normalize=False)(image)
    cropped, whole = (dc.Settings(backbone=name, crop=crop).format(data).fit(image) for crop in (True, False))
    assert config["crop_mode"] == mode and np.abs(cropped - timms.numpy().astype(float)).mean() < 1.5
    assert np.array_equal(whole.transpose(1, 2, 0), image.resize(whole.shape[1:], Image.Resampling.BICUBIC))


@pytest.mark.parametrize("behaviour", ["refuses", "hangs", "stalls"])
def test_a_download_that_goes_wrong_ends_with_what_to_do(tmp_path, behaviour):
    released = threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if behaviour != "hangs":
                self.send_response(403 if behaviour == "refuses" else 200)
                for header in {"X-Repo-Commit": "0" * 40, "ETag": '"a"', "Content-Length": "1000"}.items():
                    self.send_header(*header)
                self.end_headers()
            if behaviour == "hangs" or (behaviour == "stalls" and self.command == "GET"):
                released.wait()

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}  # in place of ten seconds
        script = (
            "import time, dcnfis_lib as dc; time.sleep = lambda _: None; dc.fit(dc.load_data(), 'resnet18.a1_in1k')"
        )
        try:
            job = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=120)
        finally:
            released.set()
            server.shutdown()
    assert b"Run once with access to huggingface.co" in job.stderr.rsplit(b"OSError: ", 1)[-1]
