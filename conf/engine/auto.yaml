# NumPy for an mlrun.nn.Module; torch for a torch.nn.Module or a LightningModule.
name: auto
