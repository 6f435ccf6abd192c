from vgpu_cli.main import app

app(prog_name="vgpu")
