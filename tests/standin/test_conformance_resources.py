"""Claims about logins, threads and files that hold for the stand-in and for real Gateways alike."""

from uuid import uuid4

from .raw import LOGIN, Client


async def test_the_gateway_describes_itself(api):
    assert await api.json("/health") == {"status": "healthy", "service": "deer-flow-gateway"}
    assert (await api.json("/api/models"))["models"][0]["name"] == "scripted"
    assert (await api.json("/api/memory/config"))["enabled"] is False
    assert (await api.post("/api/assistants/search", json={})).json()[0]["assistant_id"] == "lead_agent"
    assert (await api.json("/api/v1/auth/me"))["email"] == api.account[0]


async def test_csrf_is_checked_before_the_session(api):
    async with Client(api.base_url) as stranger:
        assert (await stranger.get("/health")).status_code == 200
        assert (await stranger.get("/api/models")).json()["detail"]["code"] == "not_authenticated"
        assert (await stranger.post("/api/threads", json={})).status_code == 403
        stale = {"Cookie": "csrf_token=a; access_token=b", "X-CSRF-Token": "a"}
        refused = await stranger.post("/api/threads", json={}, headers=stale)
        assert (refused.status_code, refused.json()["detail"]["code"]) == (401, "token_invalid")
    mismatch = await api.post("/api/threads", json={}, headers={"X-CSRF-Token": "other"})
    assert (mismatch.status_code, mismatch.json()) == (403, {"detail": "CSRF token mismatch."})


async def test_a_failed_login_replaces_the_csrf_cookie(api):
    before = api.cookies["csrf_token"]
    failed = await api.login(api.account[0], "wrong")
    # At once, since a good login clears the count towards a real Gateway's lockout.
    assert (await api.login(*api.account)).status_code == 200
    assert (failed.status_code, failed.json()["detail"]["code"]) == (401, "invalid_credentials")
    assert failed.cookies["csrf_token"] != before
    assert (await api.post(LOGIN, json={"username": "a", "password": "b"})).status_code == 422


async def test_creating_a_thread_again_keeps_its_metadata_and_a_patch_merges(api):
    thread_id = uuid4().hex
    thread = f"/api/threads/{thread_id}"
    for value in (1, 2):
        created = await api.post("/api/threads", json={"thread_id": thread_id, "metadata": {"a": value}})
        assert created.json()["metadata"] == {"a": 1}
    assert (await api.patch(thread, json={"metadata": {"b": None}})).json()["metadata"] == {"a": 1, "b": None}
    assert (await api.json(thread))["metadata"] == {"a": 1, "b": None}
    assert [(await api.delete(thread)).status_code for _ in range(2)] == [200, 404]
    assert (await api.get(f"{thread}/state")).json() == {"detail": f"Thread {thread_id} not found"}


async def test_only_2_1_checks_thread_ids(api):
    response = await api.post("/api/threads", json={"thread_id": f"a.{uuid4().hex}"})
    assert response.status_code == {"2.0": 200, "2.1": 422}[api.version]


async def test_a_search_filters_and_pages_with_the_latest_updated_first(api):
    group = uuid4().hex
    a, b, c = [await api.thread(group=group, n=n) for n in range(3)]
    await api.patch(a, json={"metadata": {"touched": True}})
    assert await api.search(metadata={"group": group}) == [a, c, b]
    assert await api.search(metadata={"group": group}, limit=1, offset=1) == [c]
    assert await api.search(metadata={"group": group, "n": 1}) == [b]
    assert await api.search(metadata={"group": group}, status="running") == []
    for query in ({"limit": 1001}, {"metadata": {"a.b": 1}}, {"metadata": {"a": {}}}):
        assert (await api.post("/api/threads/search", json=query)).status_code == 422


async def test_upload_names_are_stripped_numbered_or_silently_dropped(api):
    thread = await api.thread()
    names = ["d.txt", "dir/d.txt", "..", "a\\b.txt", "x" * 300, "数据 #1?%.txt"]
    reply = (await api.post(f"{thread}/uploads", files=[("files", (n, b"1")) for n in names])).json()
    kept = ["d.txt", "d_1.txt", "数据 #1?%.txt"]
    assert (reply["success"], reply["skipped_files"]) == (True, [])
    assert [file["filename"] for file in reply["files"]] == kept
    assert [file["filename"] for file in (await api.json(f"{thread}/uploads/list"))["files"]] == kept
    assert (await api.get(reply["files"][-1]["artifact_url"])).content == b"1"


async def test_uploads_over_the_limits_are_refused(api):
    thread = await api.thread()
    limits = await api.json(f"{thread}/uploads/limits")
    assert limits == {"max_files": 10, "max_file_size": 50 << 20, "max_total_size": 100 << 20}
    many = [("files", (f"{n}.txt", b"1")) for n in range(11)]
    large = [("files", ("small.txt", b"1")), ("files", ("large.bin", bytes((50 << 20) + 1)))]
    for files in (many, large):
        assert (await api.post(f"{thread}/uploads", files=files)).status_code == 413
    assert (await api.json(f"{thread}/uploads/list"))["files"] == []


async def test_the_model_is_told_of_an_upload_and_can_read_it(api):
    thread = await api.thread()
    await api.post(f"{thread}/uploads", files={"files": ("notes.txt", b"some notes")})
    files = [{"filename": "notes.txt", "size": 10, "path": "/mnt/user-data/uploads/notes.txt"}]
    asked = {"type": "human", "content": "@read notes.txt", "additional_kwargs": {"files": files}}
    run = await api.run([asked], thread)
    assert run.answer["content"] == "FILE: some notes"
    human = run.updates("UploadsMiddleware.before_agent")[0]["messages"][-1]
    assert files[0]["path"] in human["content"]
    assert human["additional_kwargs"]["original_user_content"] == "@read notes.txt"


async def test_a_presented_file_downloads_whole_or_in_ranges(api):
    thread = await api.thread()
    run = await api.run("@artifact 2", thread)
    [path] = run.updates("tools")[-1]["artifacts"]
    assert (await api.json(f"{thread}/state"))["values"]["artifacts"] == [path]
    url = f"{thread}/artifacts{path}?download=true"
    whole = await api.get(url)
    assert whole.content == b"# Report\n" + b"0123456789abcde\n" * 128
    assert whole.headers["Content-Type"] == "text/markdown; charset=utf-8"
    part = await api.get(url, headers={"Range": "bytes=2-7"})
    assert (part.status_code, part.content, part.headers["Content-Range"]) == (
        206,
        b"Report",
        "bytes 2-7/2057",
    )
    assert part.headers["ETag"] == whole.headers["ETag"]
    beyond = await api.get(url, headers={"Range": "bytes=2057-"})
    assert (beyond.status_code, beyond.headers["Content-Range"]) == (416, "bytes */2057")
    assert (await api.get(url, headers={"Range": "bytes=2-7", "If-Range": '"stale"'})).content == whole.content
    assert (await api.get(f"{thread}/artifacts{path}x")).status_code == 404
    assert (await api.get(f"{thread}/artifacts/report.md")).status_code == 400


async def test_without_the_download_flag_2_0_rewrites_line_ends(api):
    thread = await api.thread()
    [file] = (await api.post(f"{thread}/uploads", files={"files": ("a.txt", b"a\r\nb")})).json()["files"]
    assert (await api.get(file["artifact_url"])).content == {"2.0": b"a\nb", "2.1": b"a\r\nb"}[api.version]
    assert (await api.get(f"{file['artifact_url']}?download=true")).content == b"a\r\nb"


async def test_a_quote_in_an_uploads_name_is_stored_as_the_client_escaped_it(api):
    thread = await api.thread()
    for name, content in (('a"b.txt', b"first"), ("a%22b.txt", b"second")):
        [file] = (await api.upload(thread, {name: content})).json()["files"]
        assert file["filename"] == "a%22b.txt"
    assert (await api.json(f"{thread}/uploads/list"))["count"] == 1
    assert (await api.get(file["artifact_url"])).content == b"second"
    assert [(await api.delete(f"{thread}/uploads/a%2522b.txt")).status_code for _ in range(2)] == [200, 404]


async def test_a_converted_document_overwrites_a_file_of_its_name(spare):
    thread = await spare.thread()
    await spare.upload(thread, {"q3.md": b"mine"})
    [file] = (await spare.upload(thread, {"q3.xlsx": b"a,b\n1,2\n"})).json()["files"]
    assert (file["markdown_file"], file["markdown_virtual_path"]) == ("q3.md", "/mnt/user-data/uploads/q3.md")
    assert (await spare.get(file["markdown_artifact_url"])).raise_for_status().content != b"mine"
    _, beside = (await spare.upload(thread, {"q4.md": b"mine", "q4.xlsx": b"a,b\n1,2\n"})).json()["files"]
    assert beside["markdown_file"] == {"2.0": "q4.md", "2.1": "q4_1.md"}[spare.version]
