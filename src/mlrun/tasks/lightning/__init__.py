"""The lightning tier: a user's LightningModule, trained by Lightning's own loops, in one of mlrun's runs."""
