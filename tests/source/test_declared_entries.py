"""Entry points of Java, Ruby and PHP, and those that an OpenAPI description names."""

import pytest

from tests.source.targets import entries_of, source_of

pytestmark = pytest.mark.anyio


async def test_spring(tmp_path):
    files = {
        "Paths.java": 'interface Paths { String API = "/api"; String NOTES = API + "/notes"; }',
        "Notes.java": """
            @RestController @RequestMapping(Paths.NOTES)
            class Notes implements NotesApi {
                @GetMapping public List<Note> all() {}
                @PreAuthorize("hasRole('ADMIN')")
                @RequestMapping(path = "{id}", method = {RequestMethod.PUT, RequestMethod.PATCH})
                void save(long id) {}
                // @GetMapping("/gone")
                void helper() {}
                public void share() {}
            }
        """,
        "NotesApi.java": 'interface NotesApi { @PostMapping("/share") void share(); }',
        "Remote.java": '@FeignClient("other") interface Remote { @GetMapping("/other") String get(); }',
        "Jobs.java": 'class Jobs { @KafkaListener(topics = "jobs") void run(String job) {} }',
        "Security.java": """
            class Security {
                SecurityFilterChain chain(HttpSecurity http) {
                    return http.authorizeHttpRequests(auth -> auth
                        .requestMatchers(HttpMethod.GET, "/api/*").permitAll()
                        .anyRequest().authenticated()).build();
                }
            }
        """,
    }
    assert await entries_of(tmp_path, files) == [
        "Jobs.java Jobs.run:",
        "Notes.java Notes.all: GET /api/notes",
        "Notes.java Notes.save: PUT,PATCH /api/notes/{id} [PreAuthorize] [authenticated]",
        "Notes.java Notes.share: POST /api/notes/share [authenticated]",
    ]


async def test_jax_rs_and_servlets(tmp_path):
    files = {
        "Users.java": """
            @Path("users") @RolesAllowed("staff")
            public class Users {
                @GET @Path("/{id}") public User one(long id) {}
                @POST @PermitAll public void register() {}
            }
        """,
        "Client.java": 'interface Client { @GET("users") Call<User> users(); }',
        "Upload.java": '@WebServlet(urlPatterns = {"/upload"}) class Upload extends HttpServlet { void doPost() {} }',
    }
    assert await entries_of(tmp_path, files) == [
        "Upload.java Upload.doPost: POST /upload",
        "Users.java Users.one: GET /users/{id} [RolesAllowed]",
        "Users.java Users.register: POST /users",
    ]


async def test_rails(tmp_path):
    files = {
        "config/routes.rb": """
            Rails.application.routes.draw do
              root "notes#index"
              concern(:flaggable) { post :flag, on: :member }
              resources :notes, concerns: :flaggable do
                resources :replies, only: %i[destroy], shallow: true
              end
              get "old" => redirect("/")
              authenticate :user do
                namespace(:admin) { draw :admin }
              end
            end
        """,
        "config/routes/admin.rb": 'match "notes/purge", via: [:put]',
        "app/controllers/application_controller.rb": """
            class ApplicationController < ActionController::Base
              before_action :authenticate_user, :require_login
              def authenticate_user; @user = User.find_by(id: session[:id]); end
              def require_login; redirect_to "/" unless @user; end
            end
        """,
        "app/controllers/notes_controller.rb": """
            class NotesController < ApplicationController
              skip_before_action :require_login, only: [:index, :show]
              def index; end
              def update; end
              def flag; end
            end
        """,
        "app/views/notes/show.html.erb": "<%= params[:id] %>",
        "app/controllers/replies_controller.rb": """
            class RepliesController < ApplicationController
              def destroy; end
            end
        """,
        "app/controllers/admin/notes_controller.rb": "class Admin::NotesController\n def purge; end\nend",
    }
    assert await entries_of(tmp_path, files) == [
        "app/controllers/admin/notes_controller.rb Admin.NotesController.purge: PUT /admin/notes/purge [authenticate]",
        "app/controllers/notes_controller.rb NotesController.index: GET /",
        "app/controllers/notes_controller.rb NotesController.update: PATCH,PUT /notes/:id [require_login]",
        "app/controllers/notes_controller.rb NotesController.flag: POST /notes/:id/flag [require_login]",
        "app/controllers/replies_controller.rb RepliesController.destroy: DELETE /replies/:id [require_login]",
        "config/routes.rb GET /notes/:id: GET /notes/:id",
    ]


async def test_laravel(tmp_path):
    files = {
        "routes/web.php": r"""<?php
            use App\Admin\NoteController as AdminNotes;
            Route::get('/', function () { return view('home'); });
            Route::middleware(['web', 'auth:sanctum'])->prefix('admin')->group(function () {
                Route::match(['put', 'post'], 'notes', [AdminNotes::class, 'save'])->can('edit');
                require __DIR__ . '/more.php';
            });
        """,
        "routes/more.php": """<?php
            Route::group(['namespace' => 'Admin'], fn () => Route::get('x', 'NoteController@show'));
        """,
        "routes/api.php": r"<?php Route::apiResource('notes', \App\Http\NoteController::class)->except('store');",
        "app/Admin/NoteController.php": "<?php class NoteController {\nfunction save() {}\nfunction show() {}\n}",
        "app/Http/NoteController.php": """<?php class NoteController {
            function __construct() { $this->middleware('auth')->except('index'); }
            function index() {}
            function store() {}
            function destroy() {}
        }""",
        "public/index.php": "<?php require __DIR__ . '/../bootstrap/app.php';",
        "bootstrap/providers.php": "<?php register();",
    }
    assert await entries_of(tmp_path, files) == [
        "app/Admin/NoteController.php NoteController.save: PUT,POST /admin/notes [auth:sanctum] [can]",
        "app/Admin/NoteController.php NoteController.show: GET /admin/x [auth:sanctum]",
        "app/Http/NoteController.php NoteController.index: GET /api/notes",
        "app/Http/NoteController.php NoteController.destroy: DELETE /api/notes/{note} [auth]",
        "public/index.php /index.php: /index.php",
        "routes/web.php GET /: GET /",
    ]


async def test_plain_php(tmp_path):
    files = {
        "about.php": "<h1><?php require 'lib/header.php'; echo title(); ?></h1>",
        "admin/run.php": "<?php require_once '../lib/auth.php'; system($_GET['c']);",
        "lib/auth.php": "<?php function title() { return $_GET['t']; }",
        "lib/header.php": "<?php session_start();",
        "lib/part.php": "<?php defined('APP') or die(); echo $_GET['x'];",
    }
    assert await entries_of(tmp_path, files) == [
        "about.php /about.php: /about.php",
        "admin/run.php /admin/run.php: /admin/run.php [auth.php]",
    ]


async def test_openapi(tmp_path):
    files = {
        "api.yaml": """
            openapi: 3.0.0
            servers: [{url: "https://example.org/v1"}]
            security: [{token: []}]
            paths:
              /notes/{id}:
                get: {operationId: views.notes.show, security: []}
                put: {operationId: save, x-openapi-router-controller: views.notes}
                post: {operationId: helper}
                delete: {operationId: remove, x-eov-operation-handler: routes/notes}
        """,
        "views/notes.py": "def show(id): pass\ndef save(id, body): pass\ndef helper(): pass\n",
        "routes/notes.js": "module.exports = { remove: (req, res) => {} };",
    }
    assert await entries_of(tmp_path, files) == [
        "routes/notes.js remove: DELETE /v1/notes/{id} [token]",
        "views/notes.py show: GET /v1/notes/{id}",
        "views/notes.py save: PUT /v1/notes/{id} [token]",
    ]


@pytest.mark.slow
async def test_declarations_that_never_end_or_make_no_sense_fail_nothing(tmp_path):
    files = {
        "config/routes.rb": "concern(:a) { concerns :a, :a, :a }\nconcerns :a\nget\nresources\nroot\nget 1 => 2\ndraw",
        "routes/web.php": "<?php require 'web.php'; require 'web.php'; Route::get()->group(); Route::match(1, 2);",
        "A.java": "class A extends A { static final String B = B + B; @GetMapping(B) void a() {} }",
        "api.yaml": "openapi: 3.0.0\nservers: [{url: 'http://['}]\npaths: &p {/a: {get: *p, put: operationId}}\n",
        "broken.json": '{"openapi": "3.0", "operationId": [',
    }
    assert (await source_of(tmp_path, files)).survey.failed == ()
