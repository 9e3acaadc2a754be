"""Where a checkpoint's bytes come from, and which of them are which tensor.

tensors       the tensors of one block, read into arrays
safetensors   the index and the headers, which say where each tensor is
documents     JSON files, and the limits on them
hub           a folder whose missing files are on Hugging Face
cache         what has been downloaded, with its checksums
folder        the files of a local folder
threads       reading ahead, side by side
"""
