# A folder, named by path, with a folder of images for each class.
name: images
