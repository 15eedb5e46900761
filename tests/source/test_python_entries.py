import pytest

from tests.source.targets import entries_of, source_of
from vulnhunt.method.target.survey import Range

pytestmark = pytest.mark.anyio


async def test_flask(tmp_path):
    files = {
        "shop/__init__.py": """
            from flask import Flask
            from flask_restful import Api
            from . import admin, views
            def create_app():
                app = Flask(__name__)
                app.register_blueprint(admin.bp, url_prefix="/staff")
                app.add_url_rule("/plain", "plain", login_required(views.plain), methods=["POST"])
                app.add_url_rule("/page/<int:n>", view_func=views.Page.as_view("page"))
                api = Api(app, prefix="/api")
                api.add_resource(views.Item, "/item/<id>")
                return app
        """,
        "shop/admin.py": """
            import flask
            from unittest import mock
            ROOT = "/users"
            bp = flask.Blueprint("admin", __name__, url_prefix="/replaced")
            inner = flask.Blueprint("inner", __name__, url_prefix="/inner")
            bp.register_blueprint(inner)
            @bp.route(f"{ROOT}/<name>", methods=("GET", "POST"))
            @roles_required("admin")
            @csrf.exempt
            def user(name): pass
            @login_required
            @inner.delete("/")
            def guard_above_the_route(): pass
            @bp.route(computed())
            def dynamic(): pass
            @mock.patch("/a")
            def no_route(): pass
        """,
        "shop/views.py": """
            from flask.views import MethodView
            def plain(): pass
            class Page(MethodView):
                decorators = [login_required]
                def get(self, n): pass
                def helper(self): pass
            class Item(Resource):
                @jwt_required()
                def put(self, id): pass
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "shop/admin.py user: GET,POST /staff/users/<name> [roles_required]",
        "shop/admin.py guard_above_the_route: DELETE /staff/inner/",
        "shop/admin.py dynamic: GET",
        "shop/views.py plain: POST /plain [login_required]",
        "shop/views.py Page.get: GET /page/<int:n> [login_required]",
        "shop/views.py Item.put: PUT /api/item/<id> [jwt_required]",
    ]


async def test_a_handler_has_one_entry_point_with_a_name_of_its_own(tmp_path):
    text = "from a import app\n@app.route('/a')\n@app.route('/b')\ndef view(): pass\n"
    text += "@app.route('/c')\ndef view(): pass\n"
    first, second = (await source_of(tmp_path, {"views.py": text})).survey.entry_points
    assert (first.symbol, first.range, first.route) == ("view", Range("views.py", 2, 4), "/b")
    assert first.other_routes == (("/a", ("GET",)),)
    assert (second.symbol, second.route) == ("view#2", "/c")


async def test_django(tmp_path):
    files = {
        "site/urls.py": """
            from django.contrib import admin
            from django.urls import include, path
            urlpatterns = [path("admin/", admin.site.urls), path("blog/", include("blog.urls"))]
        """,
        "blog/urls.py": r"""
            from django.urls import include, path, re_path
            from rest_framework import routers
            from .views import *
            router = routers.DefaultRouter()
            router.register(r"notes", Notes)
            urlpatterns = [
                path("", index),
                re_path(r"^(?P<id>\d+)/$", login_required(detail)),
                path("api/", include(router.urls)),
            ]
            urlpatterns += [path("in/", include([path("edit/", Edit.as_view()), path("all/", All.as_view())]))]
        """,
        "blog/views.py": """
            from django.views import View, generic
            from rest_framework import viewsets
            def index(request): pass
            @require_POST
            def detail(request, id): pass
            class Edit(LoginRequiredMixin, View):
                def post(self, request): pass
            class All(generic.ListView):
                model = Note
            class Notes(viewsets.ViewSet):
                permission_classes = [IsAuthenticated]
                def retrieve(self, request, pk): pass
                @action(detail=True, methods=["post"], permission_classes=[AllowAny])
                def share(self, request, pk): pass
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "blog/views.py index: /blog/",
        r"blog/views.py detail: POST /blog/(?P<id>\d+)/ [login_required]",
        "blog/views.py Edit.post: POST /blog/in/edit/ [LoginRequiredMixin]",
        "blog/views.py All: /blog/in/all/",
        "blog/views.py Notes.retrieve: GET /blog/api/notes/<pk>/ [IsAuthenticated]",
        "blog/views.py Notes.share: POST /blog/api/notes/<pk>/share/",
    ]


async def test_fastapi(tmp_path):
    files = {
        "src/app/main.py": """
            from fastapi import Depends, FastAPI
            from app.items import router as items
            app = FastAPI()
            app.include_router(items, prefix="/v1", dependencies=[Depends(verify_token)])
            @app.api_route("/both", methods=["GET", "PUT"])
            async def both(db=Depends(get_db)): pass
        """,
        "src/app/items.py": """
            from fastapi import APIRouter, Depends
            router = APIRouter(prefix="/items")
            def caller(token=Depends(oauth2_scheme)): pass
            Caller = Annotated[User, Depends(caller)]
            @router.get("")
            def every(who: Caller): pass
            @router.post(path="/{id}")
            def one(id: int): pass
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "src/app/items.py every: GET /v1/items [verify_token] [caller]",
        "src/app/items.py one: POST /v1/items/{id} [verify_token]",
        "src/app/main.py both: GET,PUT /both",
    ]


async def test_aiohttp_tornado_and_the_standard_library(tmp_path):
    files = {
        "aio.py": """
            from aiohttp import web
            routes = web.RouteTableDef()
            @routes.get("/a")
            async def a(request): pass
            async def b(request): pass
            async def c(request): pass
            async def d(request): await session.get("/no", a)
            app, sub = web.Application(), None
            inner = web.Application()
            inner.add_routes(routes)
            inner.add_routes([web.post("/b", b)])
            app.router.add_route("PUT", "/c", c)
            app.router.add_get("/d", d)
            app.add_subapp("/sub/", inner)
        """,
        "plain.py": """
            import argparse, click, http.server
            class Handler(http.server.BaseHTTPRequestHandler):
                def do_GET(self): pass
                do_POST = do_GET
            @click.command()
            def tool(): pass
            if __name__ == "__main__":
                argparse.ArgumentParser().parse_args()
        """,
        "torn.py": r"""
            import tornado.web
            class Base(tornado.web.RequestHandler): pass
            class Story(Base):
                @tornado.web.authenticated
                def get(self, id): pass
            tornado.web.Application([(r"/story/(\d+)", Story)])
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "aio.py a: GET /sub/a",
        "aio.py b: POST /sub/b",
        "aio.py c: PUT /c",
        "aio.py d: GET /d",
        "plain.py Handler.do_GET: GET,POST",
        "plain.py tool:",
        "plain.py __main__:",
        r"torn.py Story.get: GET /story/(\d+) [tornado.web.authenticated]",
    ]


async def test_public_functions_count_only_in_a_library(tmp_path):
    code = {
        "src/lib/__init__.py": "from ._core import load",
        "src/lib/_core.py": "def load(): pass\ndef inner(): pass",
        "src/lib/text.py": "def parse(): pass\ndef _hidden(): pass",
    }
    library = code | {"pyproject.toml": "[project]"}
    assert await entries_of(tmp_path, library) == ["src/lib/_core.py load:", "src/lib/text.py parse:"]
    assert await entries_of(tmp_path, code) == []
    assert await entries_of(tmp_path, library | {"web.py": "@app.route('/')\ndef a(): pass"}) == ["web.py a: GET /"]
