"""A small classifier of images, which has no tokens."""

import torch
import torch.nn.functional as F
from torch import nn

from layouts.training import Training

IMAGES, CLASSES = 16, 10


class ConvNet(nn.Module):
    def __init__(self, has_batch_norm):
        super().__init__()
        norm = nn.BatchNorm2d(12, track_running_stats=False) if has_batch_norm else nn.GroupNorm(3, 12)
        self.features = nn.Sequential(
            nn.Conv2d(3, 12, 3, padding=1, bias=False),
            norm,
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(12, 20, 3),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(20, CLASSES)

    def forward(self, images):
        return self.classifier(F.adaptive_avg_pool2d(self.features(images), 1).flatten(1))


class ImageTraining(Training):
    label_count, has_batch_norm = IMAGES, False

    def make_checkpoint(self, job):
        torch.manual_seed(7)
        return ConvNet(self.has_batch_norm).state_dict()

    def build(self, checkpoint):
        model = ConvNet(self.has_batch_norm)
        model.load_state_dict(checkpoint, assign=True)
        return [model]

    def load_data(self, step):
        generator = torch.Generator().manual_seed(step)
        images = torch.randn(IMAGES, 3, 14, 14, generator=generator)
        labels = torch.randint(CLASSES, (IMAGES,), generator=generator)
        shares = (x[self.groups.dp.rank :: self.job.dp] for x in (images, labels))  # as a DistributedSampler deals
        batches = zip(*(share.contiguous().chunk(self.job.micro_batches) for share in shares), strict=True)
        return [{"images": images, "labels": labels} for images, labels in batches]

    def forward(self, model, batch):
        return model(batch["images"])


class BatchNormTraining(ImageTraining):
    has_batch_norm = True
