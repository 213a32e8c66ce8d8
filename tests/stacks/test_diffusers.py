"""A Diffusers training loop and a pipeline, as `flopsx run` sees them."""

import pytest
import torch

from tests.cli.test_steps import found
from tests.helpers import macs
from tests.stacks.models import assert_only_trains, work

pytestmark = pytest.mark.stacks

# The UNet has 8 channels on 4 × 4 pixels, and embeds the time in 32 numbers.
PIXELS = 16
FIRST = PIXELS * 3 * 8 * 9 + 8 * 32  # the layers whose inputs need no gradient
SAME = PIXELS * 2 * 8 * 8 * 9 + 32 * 8  # a residual block: one down, and two in the middle
JOINING = PIXELS * (16 * 8 * 9 + 8 * 8 * 9 + 16 * 8) + 32 * 8  # two up, with skip connections
UNET = FIRST + 32 * 32 + 3 * SAME + 2 * JOINING + PIXELS * 8 * 3 * 9


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.fixture
def unet(diffusers):
    return diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=2,
        add_attention=False,
    )


def test_a_training_loop_with_an_average_of_the_weights(diffusers, unet):
    from diffusers.training_utils import EMAModel

    def train(has_average):
        scheduler, average = diffusers.DDPMScheduler(), EMAModel(unet.parameters())
        optimizer = torch.optim.AdamW(unet.parameters())
        for _ in range(4):
            images, noise = torch.randn(2, 2, 3, 4, 4)
            times = torch.randint(1000, (2,))
            predicted = unet(scheduler.add_noise(images, noise, times), times).sample
            torch.nn.functional.mse_loss(predicted, noise).backward()
            optimizer.step()
            if has_average:
                average.step(unet.parameters())
            optimizer.zero_grad()

    profile, plain = (found(lambda on=on: train(on), skip=1) for on in (True, False))
    assert work(profile) == (3, 6, None)
    assert macs(profile.total) == (6 * UNET, 6 * (2 * UNET - FIRST), 0)
    assert_only_trains(profile)
    assert profile.total.forward.flops == plain.total.forward.flops
    assert profile.total.optimizer.flops > plain.total.optimizer.flops


def test_a_pipeline_has_a_step_for_each_denoising_step(diffusers, unet):
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    profile = found(lambda: pipeline(batch_size=2, num_inference_steps=5, output_type="np"))
    assert work(profile) == (5, 10, None)
    assert macs(profile.total) == (10 * UNET, 0, 0)
    assert (profile.generation, profile.run.evaluation) == (None, 0)
