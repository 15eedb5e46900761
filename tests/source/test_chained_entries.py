import pytest

from tests.source.targets import entries_of

pytestmark = pytest.mark.anyio


async def test_express(tmp_path):
    files = {
        "app.js": """
            const express = require("express");
            const Pages = require("./pages");
            const app = express(), pages = new Pages();
            app.get("env");
            app.get("/open", (req, res) => res.send(axios.get("/no", options)));
            app.use("/api", passport.authenticate("jwt"), require("./routes"));
            app.use(requireLogin);
            app.post("/page", pages.save.bind(pages));
            app.all(`/x/${unknown}`, lost.handler);
            app.get(["/a", "/b"], lost.other);
        """,
        "pages.js": "class Pages { save(req, res) {} }\nmodule.exports = Pages;",
        "routes/index.js": """
            const router = require("express").Router();
            const { show, remove: drop } = require("../users");
            router.route("/users/:id").get(show).delete([isAdmin], wrap(drop));
            module.exports = router;
        """,
        "users.js": "exports.show = wrap(async (req, res) => {});\nfunction remove(req) {}\nexports.remove = remove;",
        "client.js": "api.post('/users', body);\n$.get('/users', function (data) {});\ncache.get('/a', (e) => {});",
    }
    assert await entries_of(tmp_path, files) == [
        "app.js get /open: GET /open",
        "app.js (module): [requireLogin]",
        "app.js GET /a: GET /a [requireLogin]",
        "app.js GET /b: GET /b [requireLogin]",
        "pages.js Pages.save: POST /page [requireLogin]",
        "users.js show: GET /api/users/:id [passport.authenticate]",
        "users.js remove: DELETE /api/users/:id [passport.authenticate] [isAdmin]",
    ]


async def test_typescript_and_other_frameworks(tmp_path):
    files = {
        "app/(shop)/cart/[id]/route.ts": "export async function POST(request: Request) {}",
        "koa.ts": """
            import Router from "@koa/router";
            import * as notes from "./notes.js";
            const router = new Router({ prefix: "/notes" });
            router.put("/:id", checkAuth, notes.update);
        """,
        "main.ts": """
            import Fastify from "fastify";
            import plugin from "./plugin";
            const server = Fastify();
            server.register(plugin, { prefix: "/v1" });
        """,
        "nest.ts": """
            @Controller("cats")
            export class Cats {
              @Get(":id")
              @UseGuards(Owner)
              one(id: string) {}
            }
        """,
        "notes.ts": "export const update = async (ctx: Context) => {};",
        "plugin.ts": """
            export default async function routes(fastify: FastifyInstance) {
              fastify.route({ method: "POST", url: "/ping", handler: async (request) => {} });
            }
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "app/(shop)/cart/[id]/route.ts POST: POST /cart/[id]",
        "nest.ts Cats.one: GET /cats/:id [Owner]",
        "notes.ts update: PUT /notes/:id [checkAuth]",
        "plugin.ts routes.handler: POST /v1/ping",
    ]


async def test_go(tmp_path):
    files = {
        "chi.go": """
            package main
            import "github.com/go-chi/chi/v5"
            func (s *Server) routes() {
                r := chi.NewRouter()
                r.Route("/notes", func(r chi.Router) {
                    r.With(s.requireUser).Post("/{id}", s.save)
                })
            }
        """,
        "main.go": """
            package main
            import ("net/http"; "github.com/gin-gonic/gin"; "github.com/gorilla/mux"; "host.invalid/app/users")
            func main() {
                http.HandleFunc("GET /health", func(w http.ResponseWriter, r *http.Request) {})
                http.Post("/no", kind, body)
                m := mux.NewRouter().PathPrefix("/m").Subrouter()
                m.Handle("/old", withAuth(http.HandlerFunc(old))).Methods(http.MethodPut)
                v1 := gin.Default().Group("/v1", AuthRequired())
                users.Register(v1.Group("/users"))
            }
        """,
        "server.go": """
            package main
            func (s *Server) save(w http.ResponseWriter, r *http.Request) {}
            func (o *Other) save() {}
            type Server struct{}
            func old(w http.ResponseWriter, r *http.Request) {}
        """,
        "users/users.go": """
            package users
            import "github.com/gin-gonic/gin"
            func Register(group *gin.RouterGroup) { group.GET("/:id", show) }
            func show(c *gin.Context) {}
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "main.go main.HandleFunc GET /health: GET /health",
        "server.go Server.save: POST /notes/{id} [s.requireUser]",
        "server.go old: PUT /m/old [withAuth]",
        "users/users.go show: GET /v1/users/:id [AuthRequired]",
    ]


async def test_a_handler_is_found_through_modules_spreads_and_wrappers(tmp_path):
    files = {
        "app.js": """
            const app = require("express")();
            const show = require("./show");
            app.get("/direct", require("./direct"));
            app.get("/spread", ...[isAdmin], show);
            app.get("/named", show.named);
        """,
        "direct.js": "module.exports = requireLogin(function (req, res) {});",
        "show.js": "function show(req) {}\nmodule.exports = show;\nmodule.exports.named = (req) => {};",
        "src/app/a/route.ts": "import { logged } from '@/wrap';\nexport const GET = logged(async (request) => {});",
        "src/wrap.ts": "export const logged = (inner) => async (request) => inner(request);",
    }
    assert await entries_of(tmp_path, files) == [
        "direct.js exports: GET /direct [requireLogin]",
        "show.js show: GET /spread [isAdmin]",
        "show.js named: GET /named",
        "src/app/a/route.ts GET: GET /a",
    ]
