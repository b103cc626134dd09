"""The demo's models. Each is copied into a repository, as NAME/config.pbtxt and NAME/1/model.py."""
