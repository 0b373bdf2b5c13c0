//! Shader assembly: from the templates in `wgsl/` to pipelines.
//!
//! Templates are Jinja, with `#` starting a statement. Their buffers carry no binding numbers: those are given
//! here to the ones that a variant uses, and callers bind by name.

use std::borrow::Cow;
use std::path::PathBuf;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::Gpu;
use crate::{Error, Result};

static BUILT_IN: include_dir::Dir = include_dir::include_dir!("$CARGO_MANIFEST_DIR/wgsl");

/// A folder of templates.
pub struct Library(Environment<'static>);

/// A kernel variant, validated.
pub struct Shader {
    pub module: naga::Module,
    /// The buffers that it uses, by binding number.
    pub bindings: Vec<String>,
}

pub struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    bindings: Vec<String>,
}

impl Library {
    pub fn built_in() -> Self {
        Self::new(|name| BUILT_IN.get_file(name)?.contents_utf8().map(str::to_owned))
    }

    pub fn folder(folder: PathBuf) -> Self {
        Self::new(move |name| std::fs::read_to_string(folder.join(name)).ok())
    }

    fn new(read: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().line_statement_prefix("#").keep_trailing_newline(true).build();
        environment.set_syntax(syntax.expect("the syntax is fixed"));
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_loader(move |name| Ok(read(name)));
        Self(environment)
    }

    /// Changes when a built-in template does.
    pub fn fingerprint() -> u64 {
        use std::hash::{DefaultHasher, Hash, Hasher};
        let mut hasher = DefaultHasher::new();
        BUILT_IN.dirs().flat_map(include_dir::Dir::files).for_each(|file| file.contents().hash(&mut hasher));
        hasher.finish()
    }

    pub fn assemble(&self, kernel: &str, parameters: &serde_json::Value) -> Result<Shader> {
        let failed = |cause: String| Error::Device(format!("kernel {kernel}: {cause}"));
        let rendered = self.0.get_template(kernel).and_then(|template| template.render(Serde(parameters)));
        let rendered = rendered.and_then(|source| {
            if parameters["halts"] == true { self.halting(&source, parameters["admits"] == true) } else { Ok(source) }
        });
        let source = rendered.map_err(|error| failed(format!("{error:#}")))?;
        let mut module =
            naga::front::wgsl::parse_str(&source).map_err(|error| failed(error.emit_to_string(&source)))?;
        validate(&module, ValidationFlags::all() - ValidationFlags::BINDINGS)
            .map_err(|error| failed(error.emit_to_string(&source)))?;
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);

        let mut bindings = Vec::new();
        for (_, global) in module.global_variables.iter_mut() {
            if matches!(global.space, naga::AddressSpace::Storage { .. } | naga::AddressSpace::Uniform) {
                global.binding = Some(naga::ResourceBinding { group: 0, binding: bindings.len() as u32 });
                bindings.push(global.name.clone().unwrap_or_default());
            }
        }
        Ok(Shader { module, bindings })
    }

    /// A kernel's source, made to do nothing while a window waits for experts.
    fn halting(&self, source: &str, admits: bool) -> Result<String, minijinja::Error> {
        let main = source.rfind("fn main(").unwrap_or(0);
        let (head, body) = source.split_at(source[main..].find('{').map_or(0, |brace| main + brace + 1));
        self.0.get_template("streaming/halt.wgsl")?.render(minijinja::context! { head, body, admits })
    }

    /// With `checked`, the kernel keeps wgpu's bounds and loop checks.
    pub fn compile(&self, gpu: &Gpu, kernel: &str, parameters: &serde_json::Value, checked: bool) -> Result<Pipeline> {
        let Shader { module, bindings } = self.assemble(kernel, parameters)?;
        let source = wgpu::ShaderSource::Naga(Cow::Owned(module));
        let create = || {
            // SAFETY: every loop in the kernels ends, and every index follows from sizes that `Graph::check` has
            // verified, or is clamped. No index comes from a weight, except into a codebook that covers its range.
            let module = unsafe {
                gpu.device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor { label: Some(kernel), source },
                    wgpu::ShaderRuntimeChecks::all(checked),
                )
            };
            let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(kernel),
                layout: None,
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Pipeline { layout: pipeline.get_bind_group_layout(0), pipeline, bindings }
        };
        gpu.catching(create, || format!("kernel {kernel}"))
    }
}

pub fn validate(
    module: &naga::Module,
    flags: ValidationFlags,
) -> Result<ModuleInfo, Box<naga::WithSpan<naga::valid::ValidationError>>> {
    let cooperative = Capabilities::COOPERATIVE_MATRIX | Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP_BARRIER;
    Validator::new(flags, Capabilities::SUBGROUP | cooperative)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(module)
}

impl Pipeline {
    pub fn bind<'a>(
        &self,
        gpu: &Gpu,
        find: impl Fn(&str) -> Option<wgpu::BufferBinding<'a>>,
    ) -> Result<wgpu::BindGroup> {
        let entry = |(binding, name): (u32, &String)| {
            let buffer = find(name).ok_or_else(|| Error::Device(format!("no buffer for the binding {name}")))?;
            Ok(wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(buffer) })
        };
        let entries = (0..).zip(&self.bindings).map(entry).collect::<Result<Vec<_>>>()?;
        Ok(gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &entries,
        }))
    }

    pub fn dispatch(&self, pass: &mut wgpu::ComputePass, group: &wgpu::BindGroup, [x, y, z]: [usize; 3]) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups(x as u32, y as u32, z as u32);
    }
}
