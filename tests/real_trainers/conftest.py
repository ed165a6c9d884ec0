import pytest

from support.ranks import Ranks

PRELOAD = [
    "deepspeed",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "peft",
    "transformers.models.deepseek_v3.modeling_deepseek_v3",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory, world=4, preload=PRELOAD)
    yield pool
    pool.close()
