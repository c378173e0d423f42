"""Graphcore's own libraries, from PyPI, train as torch does. `.ci/ecosystem` runs this in an environment of its own."""

import copy

import poptorch
import pytorch_lightning as pl
import torch
import transformers
from lightning_graphcore import IPUAccelerator, IPUPrecision, IPUStrategy
from optimum.graphcore import IPUConfig, IPUTrainer, IPUTrainingArguments
from torch.testing import assert_close


def test_optimum_trains_a_pipelined_bert(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = transformers.BertForSequenceClassification(config)
    reference, batch = copy.deepcopy(model), {"input_ids": torch.randint(1, 20, (4, 6)), "labels": torch.arange(4) % 2}
    rows = [{name: column[row] for name, column in batch.items()} for row in range(4)]
    settings = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "lr_scheduler_type": "constant", "max_grad_norm": 1e6}
    arguments = IPUTrainingArguments(str(tmp_path), fp32=True, num_train_epochs=3, report_to="none", **settings)
    layout = IPUConfig(
        layers_per_ipu=[1, 1],
        ipus_per_replica=2,
        gradient_accumulation_steps=4,
        executable_cache_dir="",
        output_mode="all",
    )
    trainer = IPUTrainer(model, layout, arguments, train_dataset=rows)
    loss = trainer.train().training_loss

    optimizer, losses = (
        poptorch.optim.AdamW(reference.parameters(), 0.01, eps=1e-3, weight_decay=0, bias_correction=False),
        [],
    )
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(reference(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert_close(torch.tensor(loss), torch.stack(losses).mean().detach(), rtol=1e-4, atol=0)
    assert_close(trainer.model.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))

    def training_step(self, x, index):
        return torch.nn.functional.mse_loss(self.net(x), x.sin())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def test_lightning_trains_as_on_the_cpu():
    def trained(**where):
        torch.manual_seed(0)
        model, data = Regressor(), torch.utils.data.DataLoader(torch.randn(8, 3), 4)
        pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, devices=1, **where).fit(model, data)
        return model.state_dict()

    on_ipus = {"accelerator": IPUAccelerator(), "strategy": IPUStrategy(), "plugins": IPUPrecision("32-true")}
    assert_close(trained(**on_ipus), trained(accelerator="cpu"))
