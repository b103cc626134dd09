"""`inferbus brokers`: writes passwords, and the configuration that makes NATS and Redis ask for them."""

import argparse
from pathlib import Path

from pydantic import Field

from inferbus.bus.nats_users import is_producer
from inferbus_cli.launch import broker_configs
from inferbus_cli.launch.broker_configs import kept_secret, write_private
from inferbus_cli.settings.brokers import Producers
from inferbus_cli.settings.flags import add_flags, read_settings


class SetupSettings(Producers):
    store_dir: str = Field("", description="where JetStream keeps its files; FOLDER/store if not given")
    config_dir: str = Field("", description="where to write nats.conf and redis.conf; FOLDER/servers if not given")
    encrypt_at_rest: bool = Field(False, description="have JetStream encrypt, with FOLDER/servers/storage.key")
    sync_each_write: bool = Field(False, description="have JetStream sync before it confirms; needs nats-server 2.10")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="passwords that are already there are kept")
    add_flags(parser, SetupSettings)
    parser.epilog = "Each flag can also be set by a variable: --store-dir by INFERBUS_STORE_DIR, and so on."


def run(flags: argparse.Namespace) -> None:
    settings, folder = read_settings(SetupSettings, flags), flags.folder.absolute()
    servers = folder / "servers"
    redis_password = kept_secret(servers / "redis.password")
    passwords = {}
    for user in broker_configs.nats_users(settings.producer):
        passwords[user] = kept_secret(folder / user / "nats.password")
        if not is_producer(user):
            write_private(folder / user / "redis.password", f"{redis_password}\n")
    nats = broker_configs.nats_config(
        passwords,
        Path(settings.store_dir or folder / "store").absolute(),
        storage_key=broker_configs.kept_storage_key(servers / "storage.key") if settings.encrypt_at_rest else "",
        sync_each_write=settings.sync_each_write,
    )
    configs = Path(settings.config_dir or servers)
    write_private(configs / "nats.conf", nats)
    write_private(configs / "redis.conf", broker_configs.redis_config(redis_password))
    print(f"Wrote nats.conf and redis.conf in {configs}. Each user's passwords are in a folder of {folder}:")
    print(*passwords)
