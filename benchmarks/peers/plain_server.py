"""The server that users write: FastAPI and timm. Usage: python plain_server.py ARCHITECTURE PORT"""

import io
import sys

import timm
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image

overlay = {"hf_hub_id": "timm/ViT-B-16-SigLIP2", "hf_hub_filename": "open_clip_model.safetensors"}
options = {"pretrained_cfg_overlay": overlay} if "siglip" in sys.argv[1] else {}
model = timm.create_model(sys.argv[1], pretrained=True, num_classes=8, **options).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
app = FastAPI()


@app.post("/predict")
def predict(file: UploadFile) -> dict[str, float]:
    with torch.inference_mode():
        probabilities = model(transform(Image.open(io.BytesIO(file.file.read())).convert("RGB"))[None]).softmax(1)[0]
    return {"label": int(probabilities.argmax()), "confidence": float(probabilities.max())}


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
