//! A window that animates on the same device on which a model streams a reply.
//!
//! `cargo run --release --example window --features window-example -- [MODEL]`
//!
//! The text goes to the terminal. The window shows a turning shape, and a square for each token so far.

use std::error::Error;
use std::io::{self, Write};
use std::sync::Arc;
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use moebius::{Device, Event, LoadOptions, Message, Model, ModelFile, Reply, ReplyOptions, wgpu};
use winit::application::ApplicationHandler;
use winit::event::WindowEvent;
use winit::event_loop::{ActiveEventLoop, EventLoop};
use winit::window::{Window, WindowId};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let mut app = App { scene: None, outcome: Ok(()) };
    EventLoop::new()?.run_app(&mut app)?;
    app.outcome
}

struct App {
    scene: Option<Scene>,
    outcome: Result,
}

struct Scene {
    window: Arc<Window>,
    surface: wgpu::Surface<'static>,
    config: wgpu::SurfaceConfiguration,
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipeline: wgpu::RenderPipeline,
    start: Instant,
    loading: Option<JoinHandle<moebius::Result<Model>>>,
    running: Option<(Model, Reply)>,
    tokens: u32,
}

impl Scene {
    fn new(event_loop: &ActiveEventLoop) -> Result<Self> {
        let window = Arc::new(event_loop.create_window(Window::default_attributes().with_title("moebius"))?);
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let surface = instance.create_surface(window.clone())?;
        let wanted = wgpu::RequestAdapterOptions { compatible_surface: Some(&surface), ..Default::default() };
        let adapter = pollster::block_on(instance.request_adapter(&wanted))?;
        let (device, queue) = pollster::block_on(adapter.request_device(&Device::descriptor(&adapter)))?;
        let size = window.inner_size();
        let config = surface.get_default_config(&adapter, size.width, size.height).ok_or("the GPU cannot draw here")?;
        surface.configure(&device, &config);

        // Loading blocks, so it has a thread. The reply needs none of ours.
        let options = LoadOptions::default();
        let lent = Device::lent(&adapter, &device, &queue, &options)?;
        let loading = thread::spawn(move || {
            let file = ModelFile::open(std::env::args().nth(1).as_deref(), &options, &mut |_| {})?;
            Model::load(file, &lent, &options, &mut |_| {})
        });

        let (pipeline, start) = (pipeline(&device, config.format), Instant::now());
        Ok(Self {
            window,
            surface,
            config,
            device,
            queue,
            pipeline,
            start,
            loading: Some(loading),
            running: None,
            tokens: 0,
        })
    }

    /// Takes what the model has made since the last frame, without waiting for more.
    fn read(&mut self) -> Result {
        if let Some(loading) = self.loading.take_if(|loading| loading.is_finished()) {
            let model = loading.join().map_err(|_| "loading panicked")??;
            let reply = model.reply(&[Message::user("Describe a Möbius strip.")], &ReplyOptions::default())?;
            self.running = Some((model, reply));
        }
        while let Some(Poll::Ready(Some(event))) = self.running.as_mut().map(|(_, reply)| reply.poll()) {
            match event? {
                Event::Token(_) => self.tokens += 1,
                Event::Text(text) => print!("{text}"),
                Event::End(_) => println!(),
                _ => {}
            }
        }
        Ok(io::stdout().flush()?)
    }

    fn draw(&mut self) {
        self.window.request_redraw();
        let size = self.window.inner_size();
        let is_resized = (size.width, size.height) != (self.config.width, self.config.height);
        let frame = match self.surface.get_current_texture() {
            wgpu::CurrentSurfaceTexture::Success(frame) if !is_resized => frame,
            wgpu::CurrentSurfaceTexture::Timeout | wgpu::CurrentSurfaceTexture::Occluded => return,
            outdated => {
                drop(outdated);
                // Nothing may be submitted while a surface is configured, so a new size waits until loading is done.
                let Some(_pause) = self.running.as_ref().map(|(model, _)| model.pause()) else { return };
                (self.config.width, self.config.height) = (size.width.max(1), size.height.max(1));
                return self.surface.configure(&self.device, &self.config);
            }
        };
        let view = frame.texture.create_view(&Default::default());
        let target = wgpu::RenderPassColorAttachment {
            view: &view,
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        };
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(target)],
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        // The instance's number carries both the time and the count of tokens.
        let state = self.tokens.min(0x7fff) << 16 | self.start.elapsed().as_millis() as u32 & 0xffff;
        pass.draw(0..3, state..state + 1);
        drop(pass);
        self.queue.submit([encoder.finish()]);
        self.queue.present(frame);
    }
}

fn pipeline(device: &wgpu::Device, format: wgpu::TextureFormat) -> wgpu::RenderPipeline {
    let module = &device.create_shader_module(wgpu::include_wgsl!("window.wgsl"));
    let (entry_point, options) = (None, Default::default);
    device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState { module, entry_point, compilation_options: options(), buffers: &[] },
        fragment: Some(wgpu::FragmentState {
            module,
            entry_point,
            compilation_options: options(),
            targets: &[Some(format.into())],
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    })
}

impl ApplicationHandler for App {
    fn resumed(&mut self, event_loop: &ActiveEventLoop) {
        self.outcome = Scene::new(event_loop).map(|scene| self.scene = Some(scene));
    }

    fn window_event(&mut self, event_loop: &ActiveEventLoop, _: WindowId, event: WindowEvent) {
        match (event, &mut self.scene) {
            (WindowEvent::CloseRequested, _) => event_loop.exit(),
            (WindowEvent::RedrawRequested, Some(scene)) if self.outcome.is_ok() => {
                self.outcome = scene.read();
                scene.draw();
            }
            _ => {}
        }
    }

    fn about_to_wait(&mut self, event_loop: &ActiveEventLoop) {
        if self.outcome.is_err() {
            event_loop.exit();
        }
    }
}
