# As torch's OneCycleLR, over the whole run and peaking at optimizer.lr.
name: onecycle
