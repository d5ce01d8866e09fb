"""Behind nginx, with the timeouts and body limits that DeerFlow ships."""

import shutil
from dataclasses import replace

import pytest

from tests.harness.callers import attached, calling, words
from tests.harness.processes import Child, NatsServer, free_port

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
CONFIG = """
daemon off; master_process off; pid {folder}/pid; error_log stderr notice;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1; proxy_buffering off; proxy_read_timeout 60s; client_max_body_size 1m;
        location ~ /uploads {{ client_max_body_size 100m; proxy_request_buffering off; proxy_pass {gateway}; }}
        location / {{ proxy_pass {gateway}; }}
    }}
}}
"""


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
async def test_streams_files_and_limits_work_behind_nginx(gateway, run_command, tmp_path):
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)
    config = tmp_path / "nginx.conf"
    config.write_text(CONFIG.format(folder=tmp_path, port=port, gateway=gateway.url, temporary=temporary))
    with Child(NGINX, "-e", "stderr", "-c", config) as nginx, NatsServer(config="max_payload: 8MB") as server:
        nginx.wait_for("using the")
        env = replace(gateway, url=f"http://127.0.0.1:{port}").env
        await run_command("start", "--nats-url", server.url, "--owner", "me", env=env)
        async with calling(server.url) as caller:
            assert (await caller.ask("@tokens 2000")).answer == words(2000)
            heard = await caller.ask("@artifact", attachments=attached(("big.bin", b"x" * (3 << 20))))
            assert len(heard.files["report.md"]) == 1033
            refused = await caller.ask("x" * (2 << 20))
            assert refused.code == 400 and "too large for the proxy" in refused.error
