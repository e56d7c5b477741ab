from ccgr_data.cli.options import JsonOption, print_json


def command(as_json: JsonOption = False) -> None:
    """List the walks and views beside their folders in the download. It needs no store."""
    from ccgr_data.catalog import TABLES

    if as_json:
        print_json({name: [row.model_dump() for row in rows] for name, rows in TABLES.items()})
    else:
        from ccgr_data.viewing.terminal import print_catalog

        print_catalog()
