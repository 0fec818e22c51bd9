"""Finds and loads Hugging Face models and tokenizers, by hub name or folder. No code from either is ever run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.environment import set_variables
from easyfl_ext.config.settings import escaped
from easyfl_ext.errors import ConfigError, first_line, import_extra
from easyfl_ext.inspection import is_built_in

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

#: Kernels from the hub are code too. Some layers fetch theirs as they are built, and others as they run.
NO_KERNELS = {"USE_HUB_KERNELS": "NO"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def names_pretrained(conf: DictConfig) -> bool:
    """Whether the run's model is `hf` or `timm`, and not a user's own under that name."""
    name, models = conf.model, registry.models
    return name in ("hf", "timm") and not registry.means_unnamed(models, name) and is_built_in(models[name])


@dataclass(frozen=True)
class Pretrained:
    """An absolute folder, or a hub name with a commit. `key` is the config key that named it."""

    name: str
    revision: str | None = None
    key: str = "model_args.name"

    @classmethod
    def find(
        cls,
        name: object,
        revision: object = None,
        key: str = "model_args.name",
        file: str = "config.json",
        example: str = "distilbert/distilgpt2",
    ) -> "Pretrained":
        """What `name` stands for now. It must have `file`."""
        transformers = import_extra("transformers", "text")
        if not name:
            raise ConfigError(f"Set {key} to a hub name, such as {example}, or to a model's folder.")
        folder = Path(str(name)).expanduser()
        if (folder / file).is_file():
            return cls(str(folder.absolute()), None, key)
        if folder.exists() or not _HUB_NAME.fullmatch(str(name)):
            is_adapter = (folder / "adapter_config.json").is_file()
            found = "an adapter alone: export a merged model" if is_adapter else f"no folder with a {file}"
            raise ConfigError(f"{key} is '{name}', which is {found}. Give what save_pretrained wrote, or a hub name.")
        try:
            fetched = transformers.utils.cached_file(str(name), file, revision=str(revision) if revision else None)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{key} is '{name}', which is no folder here and cannot be downloaded"
                f"{f' at revision {revision}' if revision else ''}: {first_line(error)[:200].rstrip('.')}. "
                "Check the name and the network (a gated model needs HF_TOKEN), or give a folder with a copy."
            ) from None
        # The cache keeps a commit's files in a folder of its name.
        return cls(str(name), Path(fetched).parent.name, key)

    @set_variables(NO_KERNELS)
    def load(self, auto_class: str, **options: object) -> Any:
        """`from_pretrained` of one of transformers' Auto classes, without its report on the weights."""
        transformers = import_extra("transformers", "text")
        load, verbosity = getattr(transformers, auto_class).from_pretrained, transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            return load(self.name, revision=self.revision, trust_remote_code=False, **options)
        except Exception as error:  # Each file format has its own kind.
            if "trust_remote_code" in str(error):
                raise ConfigError(
                    f"'{self.name}' needs code of its own, which is never run. Name an architecture that transformers "
                    f"knows in {self.key}, or build the model yourself and use register_model."
                ) from None
            raise ConfigError(
                f"{auto_class} cannot load '{self.name}': {first_line(error)[:300].rstrip('.')}. "
                f"Check that its files are whole, or set {self.key} to another."
            ) from None
        finally:
            transformers.logging.set_verbosity(verbosity)

    def model(self, auto_class: str, config: "PretrainedConfig", **options: object) -> Any:
        """`load`, but never with an attention from the hub, which a config may name."""
        attention = {} if config._attn_implementation in (None, "eager", "sdpa") else {"attn_implementation": None}
        return self.load(auto_class, config=config, **options, **attention)

    def pin(self, arguments: DictConfig) -> None:
        """Keep in `model_args` the folder or the commit that was found, so that a resume loads the same."""
        arguments.update({"name": escaped(self.name)} | ({"revision": self.revision} if self.revision else {}))

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """It pads on the right, and with its end-of-text token where it has none for padding."""
        tokenizer = self.load("AutoTokenizer", padding_side="right")
        # Without its files, a tokenizer may still load, and then knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError(f"'{self.name}' holds no tokenizer. Save one there, or name one in data.tokenizer.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        return tokenizer
