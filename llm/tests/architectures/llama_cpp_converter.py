"""Runs llama.cpp's convert_hf_to_gguf.py on folders that have no tokenizer.

Its argument is llama.cpp's source. Each line of input is the converter's arguments, as JSON, and
gets one line in answer: null, or a traceback.
"""

import contextlib
import json
import runpy
import sys
import traceback
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def complete(folder):
    """Adds the class and the defaults, which the converter expects of a config.json."""
    path = folder / "config.json"
    config = AutoConfig.from_pretrained(folder).to_dict() | json.loads(path.read_text())
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    path.write_text(json.dumps(config))
    # Gemma's converter cuts the embedding to the tokenizer's size.
    vocabulary = {str(token): token for token in range(config["vocab_size"])}
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []})
    )


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    converter = runpy.run_path(f"{sys.argv[1]}/convert_hf_to_gguf.py")
    from conversion.base import ModelBase, ModelType, TextModel

    def without_vocabulary(self, vocab_only):
        ModelBase.prepare_metadata(self, vocab_only)
        self.gguf_writer.add_tokenizer_model("none")

    TextModel.prepare_metadata = without_vocabulary
    for line in sys.stdin:
        sys.argv[1:], error = json.loads(line), None
        # The converter keeps these options on the classes, where they would outlast this run.
        for each in ModelBase._model_classes[ModelType.TEXT].values():
            if each.supports_mtp_export:
                each.no_mtp = each.mtp_only = False
        try:
            with contextlib.redirect_stdout(sys.stderr):
                complete(Path(sys.argv[1]))
                converter["main"]()
        except (Exception, SystemExit):
            error = traceback.format_exc()
        print(json.dumps(error), flush=True)
